// The norms of q's and k's heads, and rotary positions.
#pragma once

#include "isa/levels.h"
#include "operands.h"

namespace pyfact {

struct HeadNorm {
  Matrix weight;  // [1, head width]
  float eps;
};

// Arrays are [batch x tokens, (heads + 2 key_heads) x head width].
struct Rotary {
  Matrix qkv;  // the backward pass reads it only for the norms
  Index heads, key_heads;
  Matrix cos, sin;  // [batch x tokens or tokens, rotary width]
  HeadNorm q_norm, k_norm;
  bool interleaved;
};

PYFACT_KERNEL(rotary_forward, const Rotary&, Matrix out)
PYFACT_KERNEL(rotary_backward, const Rotary&, Matrix dout, Matrix dqkv)

}  // namespace pyfact
