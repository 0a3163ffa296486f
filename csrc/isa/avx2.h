// AVX2, with FMA and F16C.
#pragma once

#include <immintrin.h>

#define PYFACT_LANES 8
#include "isa/parts/vectors.h"
#include "isa/parts/widened_bf16.h"

namespace pyfact::PYFACT_LEVEL {

PYFACT_INLINE Vec load(const float* p, Index n = kLanes) { return load_bytes<Vec>(p, n * sizeof(float)); }
PYFACT_INLINE void store(float* p, Vec v, Index n = kLanes) { store_bytes(p, v, n * sizeof(float)); }

PYFACT_INLINE void stream(float* p, Vec v) { _mm256_stream_ps(p, v); }
PYFACT_INLINE void drain() { _mm_sfence(); }

PYFACT_INLINE Bits widen(Halves halves) { return (Bits)_mm256_cvtepu16_epi32((__m128i)halves); }
PYFACT_INLINE Bits widen(Bytes bytes) { return (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)bytes)); }

PYFACT_INLINE Bytes to_int8(Vec v) {
  const __m256i whole = _mm256_cvtps_epi32(v);
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
  return (Bytes)_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts));
}

PYFACT_INLINE Vec from_f16(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }
PYFACT_INLINE Halves to_f16(Vec v) { return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }

PYFACT_INLINE void release_registers() {}

}  // namespace pyfact::PYFACT_LEVEL

#include "isa/parts/saturating_int8.h"  // it builds on the above
