// Multi-head attention.
#pragma once

#include "isa/levels.h"
#include "operands.h"

namespace pyfact {

// Rows are batch x tokens, and columns heads x head width. Only the first `queries` tokens of a sample attend.
struct Attention {
  Matrix q, k, v;
  Index batch, heads, queries;
  float scale;
  bool causal;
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
