// The register-blocked products behind every rank-wide step: c = addend + bias + a b, and sums of outer products.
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

#define PYFACT_EACH(index, count) _Pragma("GCC unroll 8") for (int index = 0; index < count; ++index)

// acc += a b. `Ahead` is how far past `a` to prefetch, for an operand that is read across its rows.
template <int Ahead, int Height, int Vectors>
PYFACT_INLINE void accumulate(Vec (&acc)[Height][Vectors], Index inner, Left a, const float* b, Index b_stride) {
#pragma GCC unroll 4
  for (Index k = 0; k < inner; ++k, b += b_stride, a.data += a.inner_stride) {
    if (Ahead) __builtin_prefetch(a.data + Ahead);
    Vec right[Vectors];
    PYFACT_EACH(j, Vectors) right[j] = load(b + j * kLanes);
    PYFACT_EACH(i, Height) {
      Vec left = splat(a.data[i * a.row_stride]);
      PYFACT_EACH(j, Vectors) acc[i][j] += left * right[j];
    }
  }
}

template <int Height, int Vectors, bool Full>
PYFACT_INLINE void micro_kernel(Index inner, Index columns, Left a, const float* b, Index b_stride, Target c) {
  Vec acc[Height][Vectors] = {};
  Index lanes[Vectors];
  PYFACT_EACH(j, Vectors) lanes[j] = Full ? kLanes : columns - j * kLanes;
  if (c.addend)
    PYFACT_EACH(i, Height) PYFACT_EACH(j, Vectors) acc[i][j] = load(c.addend + i * c.stride + j * kLanes, lanes[j]);
  if (c.bias) PYFACT_EACH(j, Vectors) {
      const Vec bias = load(c.bias + j * kLanes, lanes[j]);
      PYFACT_EACH(i, Height) acc[i][j] += bias;
    }
  accumulate<0>(acc, inner, a, b, b_stride);
  PYFACT_EACH(i, Height) PYFACT_EACH(j, Vectors) store(c.data + i * c.stride + j * kLanes, acc[i][j], lanes[j]);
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

template <int Height, int Vectors>
PYFACT_INLINE void outer_strip(Index rows, const float* wide, Index stride, const float* narrow, Index padded, float* sums) {
  Vec acc[Height][Vectors] = {};
  accumulate<24>(acc, rows, {wide, 1, stride}, narrow, padded);
  PYFACT_EACH(i, Height) PYFACT_EACH(j, Vectors) {
    float* sum = sums + i * padded + j * kLanes;
    store(sum, load(sum) + acc[i][j]);
  }
}

template <int Height, int Vectors>
__attribute__((noinline)) void outer_panel(Index rows, Index columns, const float* wide, Index stride,
                                           const float* narrow, Index padded, float* sums) {
  Index i = 0;
  for (; i + Height <= columns; i += Height)
    outer_strip<Height, Vectors>(rows, wide + i, stride, narrow, padded, sums + i * padded);
  for (; i < columns; ++i) outer_strip<1, Vectors>(rows, wide + i, stride, narrow, padded, sums + i * padded);
}

// sums[columns, padded] += wide[rows, columns]^T narrow[rows, padded], where `padded` is whole vectors.
inline void add_outer(Index rows, Index columns, const float* wide, Index stride, const float* narrow, Index padded,
                      float* sums) {
  Index j = 0;
  for (; j + kPanel <= padded; j += kPanel) outer_panel<6, 2>(rows, columns, wide, stride, narrow + j, padded, sums + j);
  if (j < padded) outer_panel<8, 1>(rows, columns, wide, stride, narrow + j, padded, sums + j);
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
