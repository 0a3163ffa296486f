// A sum of products, with its epilogue.
#pragma once

#include "isa/levels.h"
#include "operands.h"
#include "ops/gathered.h"

namespace pyfact {

// The arithmetic of a term. With bf16 its operands may be rounded to that; the sums stay fp32.
enum class DotKind { f32, bf16 };

// How a term's right operand is stored.
enum class Codec { dense };

struct Weight {
  Matrix values;
  Codec codec = Codec::dense;
};

// Adds a b to the output's columns from `column` on.
// Terms that follow each other with one Dot and one codec are summed in that Dot's accumulator, and then made floats.
// So those whose accumulator is not fp32 must come first on their columns.
struct Term {
  Matrix a;
  Weight b;
  Index column;
  DotKind dot;
};

// out = residual + scaling * (start + the terms + the gathered updates + bias)
struct Gemm {
  Matrix out;
  const Term* terms;
  Index term_count;
  Matrix start;  // may be `out` itself
  Matrix bias;
  Scaling scaling;
  Matrix residual;
  const Gathered* gathered = nullptr;
};

PYFACT_KERNEL(gemm, const Gemm&)

}  // namespace pyfact
