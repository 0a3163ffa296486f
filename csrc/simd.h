// One vector type for every SIMD level; the build sets PYFACT_LEVEL and PYFACT_LANES.
// Kernels use no standard-library templates: the linker could share an AVX copy of one with the portable path.
#pragma once

#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "kernels.h"

namespace pyfact::PYFACT_LEVEL {

constexpr Index kLanes = PYFACT_LANES;

using Vec = float __attribute__((vector_size(4 * PYFACT_LANES)));
using Bits = std::uint32_t __attribute__((vector_size(4 * PYFACT_LANES)));

#define PYFACT_INLINE inline __attribute__((always_inline))

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

PYFACT_INLINE Vec splat(float x) { return x - Vec{}; }

// Lanes past `n` read as zero and are not written.
PYFACT_INLINE Vec load(const float* p, Index n = kLanes) {
  if (n >= kLanes) {
    Vec v;
    std::memcpy(&v, p, sizeof v);
    return v;
  }
  Vec tail = {};
  std::memcpy(&tail, p, n * sizeof(float));
  return tail;
}

PYFACT_INLINE void store(float* p, Vec v, Index n = kLanes) {
  if (n >= kLanes) {
    std::memcpy(p, &v, sizeof v);
  } else {
    Vec tail = v;
    std::memcpy(p, &tail, n * sizeof(float));
  }
}

// A store that bypasses the caches, where the CPU has one. `p` must be aligned to a vector; finish with `drain`.
PYFACT_INLINE void stream(float* p, Vec v) {
#if defined(__AVX512F__) && PYFACT_LANES == 16
  _mm512_stream_ps(p, v);
#elif defined(__AVX__) && PYFACT_LANES == 8
  _mm256_stream_ps(p, v);
#else
  store(p, v);
#endif
}

PYFACT_INLINE void drain() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

// Calls body(offset, lanes) along a row. The full vectors get a constant count, so their code has no tail.
template <class Body>
PYFACT_INLINE void for_vectors(Index n, Body body) {
  Index i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, kLanes);
  if (i < n) body(i, n - i);
}

#define PYFACT_LANES_BODY(i, n) [&](Index i, Index n) __attribute__((always_inline))

PYFACT_INLINE float sum(Vec v) {
  float total = 0;
  for (int i = 0; i < kLanes; ++i) total += v[i];
  return total;
}

PYFACT_INLINE Vec first_lanes(Vec v, Index n) {
  for (Index i = n; i < kLanes; ++i) v[i] = 0;
  return v;
}

// 2^x for x <= 0. It levels off at 2^-60, which keeps slow denormals out of the products.
// Both polynomials here are taken in pairs of terms: their latency, not their count, bounds the speed.
PYFACT_INLINE Vec exp2_negative(Vec x) {
  const float round = 12582912.f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  x = x > -60.f ? x : splat(-60.f);
  const Vec shifted = x + round, f = x - (shifted - round), f2 = f * f;
  const Vec high = 9.61812911e-3f + f * 1.33335581e-3f + f2 * 1.54035304e-4f;
  const Vec series = 1.f + f * 0.693147181f + f2 * (0.240226507f + f * 0.0555041087f + f2 * high);
  return (Vec)((Bits)series + ((Bits)shifted << 23));
}

struct Gelu {
  Vec value, slope;
};

// erf by Abramowitz and Stegun 7.1.26 (error 1.5e-7), whose exponential is also the normal density's.
PYFACT_INLINE Gelu gelu(Vec x) {
  const Vec size = (Vec)((Bits)x & 0x7fffffff);
  const Vec t = 1.f / (1.f + (0.3275911f * 0.70710678f) * size), t2 = t * t;
  const Vec bell = exp2_negative(-0.72134752f * x * x);
  const Vec fit = 0.127414796f - t * 0.142248368f + t2 * (0.7107068705f - t * 0.7265760135f + t2 * 0.5307027145f);
  const Vec tail = bell * (t * fit);
  return {(x > 0.f ? x : Vec{}) - size * tail, (x > 0.f ? 1.f - tail : tail) + 0.39894228f * x * bell};
}

}  // namespace pyfact::PYFACT_LEVEL
