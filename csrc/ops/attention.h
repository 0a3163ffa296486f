// Multi-head attention.
#pragma once

#include "isa/levels.h"
#include "operands.h"

namespace pyfact {

// Rows are batch x tokens, and columns heads x head width; k and v have `key_heads`.
// Only the first `queries` tokens of a sample attend.
struct Attention {
  Matrix q, k, v;
  Index batch, heads, key_heads, queries;
  float scale;
  float cap;  // of the scores, or 0
  bool causal;
  const std::int32_t* ranges;  // [queries, 2] of the first sample: the first key seen, and the one after the last
  Index ranges_batch_stride;
  Matrix mask;  // [queries, keys] of the first sample and head: flags that allow, or numbers to add
  Index mask_batch_stride, mask_head_stride;
  Matrix keep;  // [batch x heads x queries, keys] flags
  float keep_scale;
};

struct AttentionBackward {
  Matrix dout, dq, dk, dv;
};

PYFACT_KERNEL(attention_forward, const Attention&, Matrix out)
PYFACT_KERNEL(attention_backward, const Attention&, const AttentionBackward&)

}  // namespace pyfact
