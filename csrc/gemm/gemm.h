// A sum of products, with its epilogue.
#pragma once

#include "isa/levels.h"
#include "operands.h"
#include "ops/gathered.h"

namespace pyfact {

// Adds a b to the output's columns from `column` on.
struct Term {
  Matrix a, b;
  Index column;
};

// out = residual + scaling * (start + the terms + the gathered updates + bias)
struct Gemm {
  Matrix out;
  const Term* terms;
  Index term_count;
  bool in_bf16;  // operands may be rounded to bf16; sums stay fp32
  Matrix start;  // may be `out` itself
  Matrix bias;
  Scaling scaling;
  Matrix residual;
  const Gathered* gathered = nullptr;
};

PYFACT_KERNEL(gemm, const Gemm&)

}  // namespace pyfact
