// A sum of products, with its epilogue.
#pragma once

#include "isa/levels.h"
#include "operands.h"
#include "ops/gathered.h"

namespace pyfact {

// The arithmetic of a term. With bf16 its operands may be rounded to that; the sums stay fp32.
enum class DotKind { f32, bf16, int8 };

// How a term's right operand is stored.
enum class Codec { dense, rotated };

struct Weight {
  Matrix values;  // if they are rotated, their memory goes on to the end of the last column's rotation
  Codec codec = Codec::dense;
  const float* scales = nullptr;  // one for each column, with that padding
};

// Adds a b to the output's columns from `column` on.
struct Term {
  Matrix a;
  Weight b;
  Index column;
  DotKind dot;
  const float* row_scales = nullptr;  // of an `a` in int8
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
