// The register-blocked product behind the GEMM, the rank-wide steps and attention.
// Operands are 32-bit words. A word is one float or, with `Pairs`, two bf16 that are neighbours along the sum.
#pragma once

#include "simd.h"

namespace pyfact::PYFACT_LEVEL {

// Six rows of accumulators and the operands fill the registers: 32 with AVX-512, else 16.
constexpr int kStrip = 6, kPanelVectors = kLanes == 16 ? 4 : 2;
constexpr Index kPanel = kPanelVectors * kLanes;

#ifdef __AVX512BF16__
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif

#ifdef __AMX_BF16__
constexpr bool kHasAmx = true;
#else
constexpr bool kHasAmx = false;
#endif

// Where `multiply` is that of amx.h, it takes taller strips, and 16 words at a time.
template <bool Pairs>
constexpr bool kOnAmx = Pairs && kHasAmx;
template <bool Pairs>
constexpr Index kStripRows = kOnAmx<Pairs> ? 32 : kStrip;
template <bool Pairs>
constexpr Index kStepWords = kOnAmx<Pairs> ? 16 : 1;

template <bool Pairs>
PYFACT_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#ifdef __AVX512BF16__
  if (Pairs) return _mm512_dpbf16_ps(sum, (__m512bh)b, (__m512bh)a);
#endif
  return sum + a * b;
}

// Read one word at a time, so any strides will do.
struct Left {
  const float* data;
  Index row_stride, inner_stride = 1;
};

// Read in whole vectors, in panels of kPanel columns. The default panel stride suits a row-major array.
struct Right {
  const float* data;
  Index inner_stride, panel_stride = kPanel;
};

struct Product {
  Left a;
  Right b;
  Index inner;
};

constexpr Index kMostProducts = 8;  // in one sum

struct Target {
  float* data;
  Index stride;
  bool add = false;
};

// Kept out of line: inlined, its row pointers no longer fit in registers.
template <bool Pairs, int Height, int Vectors>
__attribute__((noinline)) void micro_kernel(Index inner, Index last_lanes, Left a, Right b, Target c) {
  Vec sums[Height][Vectors];
  PYFACT_EACH(i, Height) PYFACT_EACH(j, Vectors) sums[i][j] = Vec{};
#pragma GCC unroll 2
  for (Index k = 0; k < inner; ++k, b.data += b.inner_stride, a.data += a.inner_stride) {
    Vec right[Vectors];
    PYFACT_EACH(j, Vectors) right[j] = load(b.data + j * kLanes);
    PYFACT_EACH(i, Height) {
      std::uint32_t word;
      std::memcpy(&word, a.data + i * a.row_stride, sizeof word);
      const Vec left = (Vec)(word + Bits{});
      PYFACT_EACH(j, Vectors) sums[i][j] = multiply_add<Pairs>(left, right[j], sums[i][j]);
    }
  }
  PYFACT_EACH(i, Height) PYFACT_EACH(j, Vectors) {
    float* at = c.data + i * c.stride + j * kLanes;
    const Index lanes = j + 1 < Vectors ? kLanes : last_lanes;
    store(at, c.add ? sums[i][j] + load(at, lanes) : sums[i][j], lanes);
  }
}

// All rows of one panel of at most `Vectors` vectors.
template <bool Pairs, int Vectors>
PYFACT_INLINE void panel(Index rows, Index columns, Index inner, Left a, Right b, Target c) {
  if constexpr (Vectors > 1)
    if (columns <= (Vectors - 1) * kLanes) return panel<Pairs, Vectors - 1>(rows, columns, inner, a, b, c);
  const auto strips = [&](auto kernel, Index height) __attribute__((always_inline)) {
    for (; rows >= height; rows -= height, a.data += height * a.row_stride, c.data += height * c.stride)
      kernel(inner, columns - (Vectors - 1) * kLanes, a, b, c);
  };
  if constexpr (Vectors == 1) strips(micro_kernel<Pairs, 8, 1>, 8);  // six sums would wait on the FMA's latency
  strips(micro_kernel<Pairs, kStrip, Vectors>, kStrip);
  strips(micro_kernel<Pairs, 4, Vectors>, 4);
  strips(micro_kernel<Pairs, 2, Vectors>, 2);
  strips(micro_kernel<Pairs, 1, Vectors>, 1);
}

// Sets c to the sum of one or more products, or adds that to it.
template <bool Pairs>
void multiply(Index rows, Index columns, const Product* products, Index count, Target c) {
  for (Index i = 0; i < count; ++i, c.add = true) {
    auto [a, b, inner] = products[i];
    for (Index column = 0; column < columns; column += kPanel, b.data += b.panel_stride)
      panel<Pairs, kPanelVectors>(rows, min(columns - column, kPanel), inner, a, b, {c.data + column, c.stride, c.add});
  }
}

template <bool Pairs = false>
void multiply(Index rows, Index columns, Index inner, Left a, Right b, Target c) {
  const Product product{a, b, inner};
  multiply<Pairs>(rows, columns, &product, 1, c);
}

}  // namespace pyfact::PYFACT_LEVEL
