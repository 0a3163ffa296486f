// Rows of any stored type, read and written as fp32 vectors.
#pragma once

#include "isa/current.h"

namespace pyfact::PYFACT_LEVEL {

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// The smallest such range that holds this one.
inline Range in_whole_steps(Range range, Index step) {
  return {.begin = range.begin / step * step, .end = round_up(range.end, step)};
}

struct Row {
  char* data;
  Type type;

  PYFACT_INLINE explicit operator bool() const { return data; }
  PYFACT_INLINE char* address(Index column) const { return data + column * size_of(type); }
  PYFACT_INLINE Row from(Index column) const { return {data ? address(column) : nullptr, type}; }

  PYFACT_INLINE Vec get(Index i, Index n = kLanes) const {
    if (type == Type::f32) return load(reinterpret_cast<float*>(data) + i, n);
    if (type == Type::flag) return __builtin_convertvector((Ints)widen(load_bytes<Bytes>(data + i, n)), Vec);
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
