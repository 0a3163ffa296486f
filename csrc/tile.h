// The register-blocked product behind every rank-wide step: c = addend + bias + a b.
#pragma once

#include "parallel.h"

namespace pyfact::PYFACT_LEVEL {

constexpr Index kPanel = 2 * kLanes;

// Read one scalar at a time, so any strides will do.
struct Left {
  const float* data;
  Index row_stride, inner_stride;
};

// Read in panels of kPanel columns, which must be padded to whole vectors.
struct Right {
  const float* data;
  Index inner_stride, panel_stride;
};

struct Target {
  float* data;
  Index stride;
  const float* addend = nullptr;  // same stride; may be `data` itself
  const float* bias = nullptr;
};

template <int Height, int Vectors, bool Full>
PYFACT_INLINE void micro_kernel(Index inner, Index columns, Left a, const float* b, Index b_stride, Target c) {
  Vec acc[Height][Vectors] = {};
  for (Index k = 0; k < inner; ++k, b += b_stride, a.data += a.inner_stride) {
    Vec right[Vectors];
#pragma GCC unroll 2
    for (int j = 0; j < Vectors; ++j) right[j] = load(b + j * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < Height; ++i) {
      Vec left = splat(a.data[i * a.row_stride]);
#pragma GCC unroll 2
      for (int j = 0; j < Vectors; ++j) acc[i][j] += left * right[j];
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Height; ++i) {
#pragma GCC unroll 2
    for (int j = 0; j < Vectors; ++j) {
      Index lanes = Full ? kLanes : columns - j * kLanes, at = i * c.stride + j * kLanes;
      Vec value = acc[i][j];
      if (c.bias) value += load(c.bias + j * kLanes, lanes);
      if (c.addend) value += load(c.addend + at, lanes);
      store(c.data + at, value, lanes);
    }
  }
}

// `Height` rows of the product, from row `row`.
template <int Height>
PYFACT_INLINE void strip(Index row, Index columns, Index inner, Left a, Right b, Target c) {
  a.data += row * a.row_stride;
  for (Index j = 0; j < columns; j += kPanel, b.data += b.panel_stride) {
    Index left = columns - j, at = row * c.stride + j;
    Target tile{c.data + at, c.stride, c.addend ? c.addend + at : nullptr, c.bias ? c.bias + j : nullptr};
    if (left >= kPanel)
      micro_kernel<Height, 2, true>(inner, left, a, b.data, b.inner_stride, tile);
    else if (left > kLanes)
      micro_kernel<Height, 2, false>(inner, left, a, b.data, b.inner_stride, tile);
    else if (left == kLanes)
      micro_kernel<Height, 1, true>(inner, left, a, b.data, b.inner_stride, tile);
    else
      micro_kernel<Height, 1, false>(inner, left, a, b.data, b.inner_stride, tile);
  }
}

// Six rows of two vectors fill the 16 registers of AVX2, with the operands.
inline void multiply(Index rows, Index columns, Index inner, Left a, Right b, Target c) {
  Index row = 0;
  for (; row + 6 <= rows; row += 6) strip<6>(row, columns, inner, a, b, c);
  for (; row < rows; ++row) strip<1>(row, columns, inner, a, b, c);
}

// `count` right operands of [inner, columns], each panel contiguous. at(n, k, j) gives their entries.
class Packed {
 public:
  template <class At>
  Packed(Index count, Index inner, Index columns, At at)
      : inner_(inner), panel_(min(kPanel, round_up(columns, kLanes))), count_(count),
        buffer_(inner * round_up(columns, panel_), count) {
    for (Index n = 0; n < count; ++n) {
      float* out = buffer_[n];
      for (Index start = 0; start < columns; start += panel_)
        for (Index k = 0, filled = min(panel_, columns - start); k < inner; ++k, out += panel_)
          for (Index j = 0; j < filled; ++j) out[j] = at(n, k, start + j);
    }
  }

  // A single operand serves every block.
  Right operator[](Index n) const { return {buffer_[count_ == 1 ? 0 : n], panel_, inner_ * panel_}; }

 private:
  Index inner_, panel_, count_;
  Buffer buffer_;
};

}  // namespace pyfact::PYFACT_LEVEL
