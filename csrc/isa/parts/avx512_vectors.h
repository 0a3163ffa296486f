// What every level with AVX-512 has.
#pragma once

#include <immintrin.h>

#define PYFACT_LANES 16
#include "isa/parts/vectors.h"

namespace pyfact::PYFACT_LEVEL {

PYFACT_INLINE Vec load(const float* p, Index n = kLanes) {
  return n < kLanes ? _mm512_maskz_loadu_ps((1u << n) - 1, p) : _mm512_loadu_ps(p);
}

PYFACT_INLINE void store(float* p, Vec v, Index n = kLanes) {
  n < kLanes ? _mm512_mask_storeu_ps(p, (1u << n) - 1, v) : _mm512_storeu_ps(p, v);
}

PYFACT_INLINE void stream(float* p, Vec v) { _mm512_stream_ps(p, v); }
PYFACT_INLINE void drain() { _mm_sfence(); }

PYFACT_INLINE Bits widen(Halves halves) { return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves); }
PYFACT_INLINE Bits widen(Bytes bytes) { return (Bits)_mm512_maskz_cvtepu8_epi32(0xffff, (__m128i)bytes); }

PYFACT_INLINE Bytes to_int8(Vec v) {
  return (Bytes)_mm512_maskz_cvtepi32_epi8(0xffff, _mm512_maskz_cvtps_epi32(0xffff, v));
}

PYFACT_INLINE Ints multiply_pairs(Shorts a, Shorts b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

PYFACT_INLINE Vec from_f16(Halves halves) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves); }
PYFACT_INLINE Halves to_f16(Vec v) { return (Halves)_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT); }

}  // namespace pyfact::PYFACT_LEVEL
