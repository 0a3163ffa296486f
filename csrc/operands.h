// What the bindings hand to the kernels of several ops. A null pointer means absent.
#pragma once

#include <cstdint>

namespace pyfact {

using Index = std::int64_t;

// Functions outside a level's namespace are always inlined, so that no level shares another's copy of one.
#define PYFACT_INLINE inline __attribute__((always_inline))

enum class Type { f32, bf16, f16, flag, i8, i16 };

PYFACT_INLINE constexpr bool is_float(Type type) { return type <= Type::f16; }

PYFACT_INLINE constexpr Index size_of(Type type) {
  return type == Type::f32 ? 4 : type == Type::flag || type == Type::i8 ? 1 : 2;
}

// Strides count elements. Only a GEMM's operands may have a column stride other than 1.
struct Matrix {
  char* data = nullptr;
  Type type = Type::f32;
  Index rows = 0, columns = 0, row_stride = 0, column_stride = 1;
};

PYFACT_INLINE Matrix transposed(const Matrix& m) {
  return {
      .data = m.data,
      .type = m.type,
      .rows = m.columns,
      .columns = m.rows,
      .row_stride = m.column_stride,
      .column_stride = m.row_stride,
  };
}

PYFACT_INLINE Matrix matrix_of(const float* floats, Index rows, Index columns, Index stride) {
  char* data = reinterpret_cast<char*>(const_cast<float*>(floats));
  return {.data = data, .type = Type::f32, .rows = rows, .columns = columns, .row_stride = stride};
}

enum class Activation { none, relu, gelu, gelu_tanh, quick_gelu, silu };

// z = LayerNorm(x), RMSNorm(x), act(x), act(left half of x) * right half of x, or x.
struct Prologue {
  Matrix x;
  Matrix gamma, beta;
  float eps;
  float* stats;  // [rows, 2]: LayerNorm's mean and reciprocal deviation
  Activation activation;
  bool gated;
  bool rms;  // the norm takes the mean to be 0
};

constexpr Index kRotation = 64;  // the entries that one block of a rotation mixes

// Some columns of a wide array become the left operand of a product in int8: values * scale = (columns H) * gain.
struct Rounding {
  Index column = 0;
  Index width = 0;
  const float* gain = nullptr;  // one for each of the values' columns
  Matrix values;                // padded to whole rotations
  float* scales = nullptr;      // one for each row
};

// Where the prologue's output goes: to either or neither of these.
struct GemmInput {
  Type type;  // the step's, which it takes first
  Matrix z;
  Rounding rounding;
};

// What multiplies a product on its way out.
struct Scaling {
  float factor = 1;
  Matrix gain;               // [1, columns]
  Matrix keep;               // [rows, columns] flags
  const float* sample_gain;  // one for each `rows_per_sample` rows
  Index rows_per_sample = 1;
};

}  // namespace pyfact
