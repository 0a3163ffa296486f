// Python's arguments, and the checks on them. A tensor arrives as a description of its memory, so that the extension
// need not link torch. Each is checked against the sizes that the kernel will touch.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "isa/levels.h"
#include "operands.h"

namespace pyfact::bind {

namespace py = pybind11;
using Unlocked = py::call_guard<py::gil_scoped_release>;

// address, type, rows, columns, row stride, column stride
using Described = std::optional<std::tuple<std::uintptr_t, int, Index, Index, Index, Index>>;

constexpr Index kAny = -1;

inline void require(bool holds, const char* what) {
  if (!holds) throw py::value_error(std::string("pyfact._C: bad ") + what);
}

// Of any type and strides; absent if None.
inline Matrix any_matrix(const Described& given, Index rows, Index columns, const char* name) {
  if (!given) return {};
  const auto& [address, type, height, width, row_stride, column_stride] = *given;
  require((rows == kAny || height == rows) && (columns == kAny || width == columns), name);
  require(type >= 0 && type <= int(Type::i8), name);
  return {reinterpret_cast<char*>(address), Type(type), height, width, row_stride, width == 1 ? 1 : column_stride};
}

// Numbers whose rows are contiguous.
inline Matrix optional(const Described& given, Index rows, Index columns, const char* name) {
  const Matrix m = any_matrix(given, rows, columns, name);
  require(is_float(m.type) && (m.column_stride == 1 || !m.data), name);
  return m;
}

inline Matrix required(const Described& given, Index rows, Index columns, const char* name) {
  require(given.has_value(), name);
  return optional(given, rows, columns, name);
}

// Numbers whose rows or columns are contiguous.
inline Matrix operand(const Described& given, Index rows, Index columns, const char* name) {
  Matrix m = any_matrix(given, rows, columns, name);
  if (m.rows == 1) m.row_stride = 1;
  require(given && is_float(m.type) && (m.column_stride == 1 || m.row_stride == 1 || !m.data), name);
  return m;
}

inline Index padded(Index width) { return (width + kRotation - 1) / kRotation * kRotation; }

// int8 whose rows or columns are contiguous, and whole rotations long.
inline Matrix rotated_operand(const Described& given, Index rows, Index columns, const char* name) {
  const Matrix m = any_matrix(given, rows, columns, name);
  require(given && m.type == Type::i8 && m.columns == padded(m.columns), name);
  require(m.column_stride == 1 || m.row_stride == 1 || !m.data, name);
  return m;
}

// Rows that a `Rounding` fills.
inline Matrix rounded_rows(const Described& given, Index rows, Index columns, const char* name) {
  const Matrix m = rotated_operand(given, rows, columns, name);
  const bool is_aligned = reinterpret_cast<std::uintptr_t>(m.data) % sizeof(float) == 0;
  require(m.column_stride == 1 && m.row_stride == m.columns && is_aligned, name);
  return m;
}

inline Matrix flags(const Described& given, Index rows, Index columns, const char* name) {
  const Matrix m = any_matrix(given, rows, columns, name);
  require(!m.data || (m.type == Type::flag && m.column_stride == 1), name);
  return m;
}

// `count` contiguous fp32 numbers; null if None.
inline float* floats(const Described& given, Index count, const char* name) {
  const Matrix m = optional(given, kAny, kAny, name);
  require(!given || (m.type == Type::f32 && m.rows * m.columns == count && (m.rows < 2 || m.row_stride == m.columns)), name);
  return reinterpret_cast<float*>(m.data);
}

// The level's name, and the number of threads.
using Machine = std::pair<std::string, int>;

inline int level_named(const std::string& name) {
  for (int level = 0; level < kLevelCount; ++level)
    if (name == level_name(level) && cpu_runs(level)) return level;
  throw py::value_error("pyfact._C: bad SIMD level");
}

template <class Kernel, class... Operands>
void launch(const Machine& machine, const Kernel (&by_level)[kLevelCount], const Operands&... operands) {
  const auto& [level, threads] = machine;
  require(threads > 0, "thread count");
  by_level[level_named(level)](operands..., threads);
}

}  // namespace pyfact::bind
