// What a linear does to whole rows on either side of its GEMM.
#pragma once

#include "isa/levels.h"
#include "operands.h"

namespace pyfact {

// Columns of a wide array that meet one [block, rank] factor.
struct Block {
  Index column, width;
};

struct Side {
  const float* factor;  // [block, rank], or [count, block, rank] if per_block
  bool per_block;
  Index block, rank;
  const Block* blocks;
  Index count;
};

// t_a = z_a down_a;  h = scale * keep * (t core);  output block b gains h_b up_b^T
struct Update {
  Side down, up;
  const float* core;  // [up.count, down.count, down.rank, up.rank]; null is the identity
  Matrix keep;
  float scale;
  Matrix t, h;
};

struct OutputBackward {
  Matrix dy, scaled;  // `scaled` receives dy times the scaling
  Matrix dt;
  float *dcore, *dup;
  const Rounding* roundings;  // of `scaled`, one for each weight in int8
  Index rounding_count;
};

struct InputBackward {
  Matrix dz, dt, addend;
  Matrix dx;  // may be dz itself
  float* ddown;
};

PYFACT_KERNEL(input_forward, const Prologue&, const Update*, const GemmInput&)
PYFACT_KERNEL(input_backward, const Prologue&, const Update*, const InputBackward&)
PYFACT_KERNEL(output_backward, const Scaling&, const Update*, const OutputBackward&)

}  // namespace pyfact
