// The register-blocked product behind the GEMM, the rank-wide steps and attention.
#pragma once

#include "isa/current.h"

namespace pyfact::PYFACT_LEVEL {

// Kept out of line: inlined, its row pointers no longer fit in registers.
template <class Dot, int Height, int Vectors>
__attribute__((noinline)) void micro_kernel(Index words, Index last_lanes, Left a, Right b, Target c) {
  using Sums = typename Dot::Sums;
  Sums sums[Height][Vectors];
  PYFACT_EACH(i, Height) PYFACT_EACH(j, Vectors) sums[i][j] = Sums{};
#pragma GCC unroll 2
  for (Index k = 0; k < words; ++k, b.data += b.inner_stride, a.data += a.inner_stride) {
    Vec right[Vectors];
    PYFACT_EACH(j, Vectors) right[j] = load(b.data + j * kLanes);
    PYFACT_EACH(i, Height) {
      std::uint32_t word;
      std::memcpy(&word, a.data + i * a.row_stride, sizeof word);
      const Vec left = (Vec)(word + Bits{});
      PYFACT_EACH(j, Vectors) sums[i][j] = Dot::multiply_add(left, right[j], sums[i][j]);
    }
  }
  PYFACT_EACH(i, Height) PYFACT_EACH(j, Vectors) {
    float* at = c.data + i * c.stride + j * kLanes;
    const Index lanes = j + 1 < Vectors ? kLanes : last_lanes;
    store(at, (Vec)(c.add ? sums[i][j] + (Sums)load(at, lanes) : sums[i][j]), lanes);
  }
}

// A Dot's sums in vector registers.
struct VectorTile {
  static constexpr Index kRows = 6;               // of a strip
  static constexpr Index kStepWords = 1;          // a right operand is padded to whole steps
  static constexpr bool kTakesAnyStrides = true;  // in its left operand
  static constexpr bool kOutrunsPacking = false;  // whether its products are so quick that reading the weight shows

  // Sets c to the sum of one or more products, or adds that to it. c holds the Dot's own kind of sums.
  template <class Dot>
  static void multiply(Index rows, Index columns, const Product* products, Index count, Target c) {
    for (Index i = 0; i < count; ++i) {
      auto [a, b, words] = products[i];
      for (Index column = 0; column < columns; column += kPanel, b.data += b.panel_stride) {
        const Target part{.data = c.data + column, .stride = c.stride, .add = c.add};
        multiply_panel<Dot, kPanelVectors>(rows, min(columns - column, kPanel), words, a, b, part);
      }
      c.add = true;
    }
  }

 private:
  // All rows of one panel of at most `Vectors` vectors.
  template <class Dot, int Vectors>
  static PYFACT_INLINE void multiply_panel(Index rows, Index columns, Index words, Left a, Right b, Target c) {
    const Index last_lanes = columns - (Vectors - 1) * kLanes;
    if constexpr (Vectors > 1)
      if (last_lanes <= 0) return multiply_panel<Dot, Vectors - 1>(rows, columns, words, a, b, c);
    const auto strips = [&](auto kernel, Index height) __attribute__((always_inline)) {
      for (; rows >= height; rows -= height) {
        kernel(words, last_lanes, a, b, c);
        a.data += height * a.row_stride;
        c.data += height * c.stride;
      }
    };
    if constexpr (Vectors == 1) strips(micro_kernel<Dot, 8, 1>, 8);  // six sums would wait on the FMA's latency
    strips(micro_kernel<Dot, kRows, Vectors>, kRows);
    strips(micro_kernel<Dot, 4, Vectors>, 4);
    strips(micro_kernel<Dot, 2, Vectors>, 2);
    strips(micro_kernel<Dot, 1, Vectors>, 1);
  }
};

// c = a b, or c += a b
template <class Dot>
void multiply(Index rows, Index columns, Index words, Left a, Right b, Target c) {
  const Product product{.a = a, .b = b, .words = words};
  Dot::RegisterTile::template multiply<Dot>(rows, columns, &product, 1, c);
}

}  // namespace pyfact::PYFACT_LEVEL
