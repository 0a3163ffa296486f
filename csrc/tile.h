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

  PYFACT_INLINE Target moved(Index rows, Index columns) const {
    const Index by = rows * stride + columns;
    return {data + by, stride, addend ? addend + by : nullptr, bias ? bias + columns : nullptr};
  }
};

template <int Height, int Vectors, bool Full>
PYFACT_INLINE void micro_kernel(Index inner, Index columns, Left a, const float* b, Index b_stride, Target c) {
  Vec acc[Height][Vectors] = {};
#pragma GCC unroll 4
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

// `Height` rows of `count` panels. Kept out of line: inlined, its row pointers no longer fit in registers.
template <int Height, int Vectors, bool Full>
__attribute__((noinline)) void panels(Index count, Index columns, Index inner, Left a, Right b, Target c) {
  for (; count > 0; --count, b.data += b.panel_stride, c = c.moved(0, kPanel))
    micro_kernel<Height, Vectors, Full>(inner, columns, a, b.data, b.inner_stride, c);
}

// `Height` rows of the product, from row `row`.
template <int Height>
PYFACT_INLINE void strip(Index row, Index columns, Index inner, Left a, Right b, Target c) {
  const Index whole = columns / kPanel, left = columns % kPanel;
  a.data += row * a.row_stride;
  if (whole) panels<Height, 2, true>(whole, kPanel, inner, a, b, c.moved(row, 0));
  if (!left) return;
  b.data += whole * b.panel_stride;
  c = c.moved(row, whole * kPanel);
  if (left > kLanes)
    panels<Height, 2, false>(1, left, inner, a, b, c);
  else if (left == kLanes)
    panels<Height, 1, true>(1, left, inner, a, b, c);
  else
    panels<Height, 1, false>(1, left, inner, a, b, c);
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
