// Vectors of PYFACT_LANES lanes, and what needs no particular instruction.
#pragma once

#include <cstring>

#include "operands.h"

#define PYFACT_EACH(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < count; ++index)

namespace pyfact::PYFACT_LEVEL {

constexpr Index kLanes = PYFACT_LANES;

using Vec = float __attribute__((vector_size(4 * PYFACT_LANES)));
using Bits = std::uint32_t __attribute__((vector_size(4 * PYFACT_LANES)));
using Ints = std::int32_t __attribute__((vector_size(4 * PYFACT_LANES)));
using Halves = std::uint16_t __attribute__((vector_size(2 * PYFACT_LANES)));
using Shorts = std::int16_t __attribute__((vector_size(4 * PYFACT_LANES)));
using Bytes = std::uint8_t __attribute__((vector_size(PYFACT_LANES)));

constexpr float kInfinity = __builtin_inff();

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a > b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// The length of the fewest equal parts of `total` that are at most `limit`, in whole `unit`s.
constexpr Index even_share(Index total, Index limit, Index unit = 1) {
  return round_up(ceil_div(max(total, 1), ceil_div(max(total, 1), limit)), unit);
}

PYFACT_INLINE Vec splat(float x) { return x - Vec{}; }

PYFACT_INLINE Ints lane_numbers() {
  Ints numbers;
  PYFACT_EACH(i, kLanes) numbers[i] = i;
  return numbers;
}

// The first `n` lanes of v, and `rest` in the others.
PYFACT_INLINE Vec first_lanes(Vec v, Index n, float rest = 0) {
  return n >= kLanes ? v : lane_numbers() < std::int32_t(n) ? v : splat(rest);
}

// Bytes past `bytes` read as zero.
template <class Vector>
PYFACT_INLINE Vector load_bytes(const void* p, Index bytes) {
  Vector v;
  if (bytes >= Index(sizeof v)) {
    std::memcpy(&v, p, sizeof v);
    return v;
  }
  Vector tail = {};
  std::memcpy(&tail, p, bytes);
  return tail;
}

template <class Vector>
PYFACT_INLINE void store_bytes(void* p, Vector v, Index bytes) {
  if (bytes >= Index(sizeof v)) {
    std::memcpy(p, &v, sizeof v);
  } else {
    Vector tail = v;
    std::memcpy(p, &tail, bytes);
  }
}

// Calls body(offset, lanes) along a row. The full vectors get a constant count, so their code has no tail.
template <class Body>
PYFACT_INLINE void for_vectors(Index n, Body body) {
  Index i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, kLanes);
  if (i < n) body(i, n - i);
}

#define PYFACT_LANES_BODY(i, n) [&](Index i, Index n) __attribute__((always_inline))

// The lanes of the lower, or the upper, halves of a and b in turn.
#if PYFACT_LANES == 16
#define PYFACT_ZIP(h) \
  h, h + 16, h + 1, h + 17, h + 2, h + 18, h + 3, h + 19, h + 4, h + 20, h + 5, h + 21, h + 6, h + 22, h + 7, h + 23
#elif PYFACT_LANES == 8
#define PYFACT_ZIP(h) h, h + 8, h + 1, h + 9, h + 2, h + 10, h + 3, h + 11
#else
#define PYFACT_ZIP(h) h, h + 4, h + 1, h + 5
#endif

template <bool Upper>
PYFACT_INLINE Vec zip(Vec a, Vec b) {
  constexpr int from = Upper * PYFACT_LANES / 2;
#ifdef __clang__
  return __builtin_shufflevector(a, b, PYFACT_ZIP(from));
#else
  return __builtin_shuffle(a, b, Ints{PYFACT_ZIP(from)});
#endif
}

#define PYFACT_FOUR_PARTNERS(first, d) (first) ^ d, (first + 1) ^ d, (first + 2) ^ d, (first + 3) ^ d
#if PYFACT_LANES == 16
#define PYFACT_PARTNERS(d) \
  PYFACT_FOUR_PARTNERS(0, d), PYFACT_FOUR_PARTNERS(4, d), PYFACT_FOUR_PARTNERS(8, d), PYFACT_FOUR_PARTNERS(12, d)
#elif PYFACT_LANES == 8
#define PYFACT_PARTNERS(d) PYFACT_FOUR_PARTNERS(0, d), PYFACT_FOUR_PARTNERS(4, d)
#else
#define PYFACT_PARTNERS(d) PYFACT_FOUR_PARTNERS(0, d)
#endif

// Lane i gets lane i ^ Distance.
template <int Distance>
PYFACT_INLINE Vec partners(Vec v) {
#ifdef __clang__
  return __builtin_shufflevector(v, v, PYFACT_PARTNERS(Distance));
#else
  return __builtin_shuffle(v, Ints{PYFACT_PARTNERS(Distance)});
#endif
}

constexpr int kHalvings = kLanes == 16 ? 4 : kLanes == 8 ? 3 : 2;

PYFACT_INLINE void transpose(Vec (&square)[kLanes]) {
  PYFACT_EACH(round, kHalvings) {
    Vec next[kLanes];
    PYFACT_EACH(i, kLanes / 2) {
      next[2 * i] = zip<false>(square[i], square[i + kLanes / 2]);
      next[2 * i + 1] = zip<true>(square[i], square[i + kLanes / 2]);
    }
    PYFACT_EACH(i, kLanes) square[i] = next[i];
  }
}

PYFACT_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// Each vector's upper half added to its lower, with the lanes of a and b in turn.
template <class Vector>
PYFACT_INLINE Vector fold(Vector a, Vector b) {
  return (Vector)zip<false>((Vec)a, (Vec)b) + (Vector)zip<true>((Vec)a, (Vec)b);
}

PYFACT_INLINE float sum(Vec v) {
  PYFACT_EACH(round, kHalvings) v = fold(v, v);
  return v[0];
}

PYFACT_INLINE float largest(Vec v) {
  PYFACT_EACH(round, kHalvings) v = larger(zip<false>(v, v), zip<true>(v, v));
  return v[0];
}

// 2^x for x <= 0, and NaN for NaN. Below 2^-60 it is zero, which keeps slow denormals out of the products.
// The polynomial is taken in pairs of terms: its latency, not its count, bounds the speed.
PYFACT_INLINE Vec exp2_negative(Vec x) {
  const float round = 12582912.f + 127;  // adding it leaves the nearest integer, biased, in the low bits
  const Vec shifted = x + round, f = x - (shifted - round), f2 = f * f;
  const Vec high = 9.61812911e-3f + f * 1.33335581e-3f + f2 * 1.54035304e-4f;
  const Vec series = 1.f + f * 0.693147181f + f2 * (0.240226507f + f * 0.0555041087f + f2 * high);
  return x < -60.f ? Vec{} : series * (Vec)((Bits)shifted << 23);
}

constexpr float kLog2E = 1.44269504f;

}  // namespace pyfact::PYFACT_LEVEL
