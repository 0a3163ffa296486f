// Rows of any stored type, read and written as fp32 vectors.
#pragma once

#include "simd.h"

namespace pyfact::PYFACT_LEVEL {

using Halves = std::uint16_t __attribute__((vector_size(2 * PYFACT_LANES)));
using Flags = std::uint8_t __attribute__((vector_size(PYFACT_LANES)));

PYFACT_INLINE Bits widen(Halves halves) {
#if defined(PYFACT_AVX512)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)halves);
#elif defined(PYFACT_AVX2)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

PYFACT_INLINE Vec from_flags(Flags flags) {
#if defined(PYFACT_AVX512)
  return __builtin_convertvector((Ints)_mm512_maskz_cvtepu8_epi32(0xffff, (__m128i)flags), Vec);
#elif defined(PYFACT_AVX2)
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)flags)));
#else
  return __builtin_convertvector(__builtin_convertvector(flags, Ints), Vec);
#endif
}

// To nearest, ties to even.
PYFACT_INLINE Halves to_bf16(Vec v) {
#ifdef __AVX512BF16__
  return (Halves)_mm512_cvtneps_pbh(v);
#else
  const Bits bits = (Bits)v, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(v == v ? rounded : Bits{} + 0x7fc0, Halves);
#endif
}

PYFACT_INLINE Vec from_f16(Halves halves) {
#if defined(PYFACT_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#elif defined(PYFACT_AVX2)
  return _mm256_cvtph_ps((__m128i)halves);
#else
  const Bits bits = widen(halves), size = (bits & 0x7fff) << 13;
  const Bits moved = size >= 0x0f800000 ? size | 0x7f800000 : (Bits)((Vec)size * 0x1p112f);
  return (Vec)(moved | (bits & 0x8000) << 16);
#endif
}

PYFACT_INLINE Halves to_f16(Vec v) {
#if defined(PYFACT_AVX512)
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(PYFACT_AVX2)
  return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#else
  const Bits size = (Bits)v & 0x7fffffff;
  const Bits normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits tiny = (Bits)((Vec)size + 0.5f) - 0x3f000000;  // the sum rounds to fp16's smallest step
  const Bits huge = size > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  const Bits half = size >= 0x47800000 ? huge : size < 0x38800000 ? tiny : normal;
  return __builtin_convertvector(half | ((Bits)v >> 16 & 0x8000), Halves);
#endif
}

struct Row {
  char* data;
  Type type;

  PYFACT_INLINE explicit operator bool() const { return data; }
  PYFACT_INLINE Row from(Index column) const { return {data ? data + column * size_of(type) : nullptr, type}; }

  PYFACT_INLINE Vec get(Index i, Index n = kLanes) const {
    if (type == Type::f32) return load(reinterpret_cast<float*>(data) + i, n);
    if (type == Type::flag) return from_flags(load_bytes<Flags>(data + i, n));
    const Halves halves = load_bytes<Halves>(data + 2 * i, 2 * n);
    return type == Type::bf16 ? (Vec)(widen(halves) << 16) : from_f16(halves);
  }

  PYFACT_INLINE void set(Index i, Vec v, Index n = kLanes) const {
    if (type == Type::f32) return store(reinterpret_cast<float*>(data) + i, v, n);
    store_bytes(data + 2 * i, type == Type::bf16 ? to_bf16(v) : to_f16(v), 2 * n);
  }

  PYFACT_INLINE void prefetch(Index count) const {
    for (Index byte = 0; data && byte < count * size_of(type); byte += 64) __builtin_prefetch(data + byte, 0, 2);
  }
};

PYFACT_INLINE Row row_of(const Matrix& m, Index row, Index column = 0) {
  return Row{m.data, m.type}.from(row * m.row_stride + column * m.column_stride);
}

PYFACT_INLINE Row row_of(const float* floats) { return {reinterpret_cast<char*>(const_cast<float*>(floats)), Type::f32}; }

inline Matrix part_of(const Matrix& m, Index row, Index rows, Index column, Index columns) {
  return {row_of(m, row, column).data, m.type, rows, columns, m.row_stride, m.column_stride};
}

PYFACT_INLINE float* floats_of(const Matrix& m) { return reinterpret_cast<float*>(m.data); }

// target = factor * source
inline void copy_row(Row source, Index width, Row target, float factor = 1) {
  for_vectors(width, PYFACT_LANES_BODY(i, n) { target.set(i, source.get(i, n) * factor, n); });
}

inline void copy(const Matrix& source, const Matrix& target, float factor = 1) {
  for (Index row = 0; row < source.rows; ++row)
    copy_row(row_of(source, row), source.columns, row_of(target, row), factor);
}

inline void clear(const Matrix& m) {
  for (Index row = 0; row < m.rows; ++row) std::memset(row_of(m, row).data, 0, m.columns * size_of(m.type));
}

// One row's share of a `Scaling`, from a column on.
struct RowScaling {
  float factor;
  Row gain, keep;

  PYFACT_INLINE RowScaling(const Scaling& s, Index row, Index column)
      : factor(s.sample_gain ? s.factor * s.sample_gain[row / s.rows_per_sample] : s.factor),
        gain(row_of(s.gain, 0, column)), keep(row_of(s.keep, row, column)) {}

  PYFACT_INLINE Vec apply(Vec v, Index i, Index n) const {
    if (gain) v *= gain.get(i, n);
    if (keep) v *= keep.get(i, n);
    return v * factor;
  }
};

}  // namespace pyfact::PYFACT_LEVEL
