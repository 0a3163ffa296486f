// The register tile on AMX. Registers 0 to 3 hold 32 x 32 sums, 4 and 5 the left words, and 6 and 7 the right.
// Columns come in whole vectors, left words lie in a row, and a right operand is padded as `pack_right` pads it.
#pragma once

#include "isa/parts/avx512_vectors.h"
#include "isa/parts/dot.h"

namespace pyfact::PYFACT_LEVEL {
namespace registers {

constexpr Index kSide = 16;  // of a register, in rows and in words

// A left operand's last words, when they do not fill a register, padded with zeros.
using Tail = float[2 * kSide * kSide];

struct alignas(64) Configuration {
  std::uint8_t palette;
  std::uint8_t unused[15];
  std::uint16_t bytes[16];
  std::uint8_t rows[16];
};

// Shapes the registers so that no row past the strip's is touched. Other libraries shape them too, so it asks first.
inline void set_height(Index height) {
  const Index upper = min(height, kSide);
  const Index lower = height - upper;
  const Index rows[] = {upper, upper, lower, lower, upper, lower, kSide, kSide};
  Configuration wanted{.palette = 1};
  PYFACT_EACH(i, 8) {
    wanted.rows[i] = rows[i];
    wanted.bytes[i] = rows[i] ? 4 * kSide : 0;
  }
  Configuration present;
  asm volatile("sttilecfg %0" : "=m"(present));
  if (std::memcmp(&wanted, &present, sizeof wanted)) asm volatile("ldtilecfg %0" ::"m"(wanted));
}

// The right words bypass L1, which then keeps the left ones for the next columns.
template <class Dot, bool Tall, bool Wide>
PYFACT_INLINE void add_step(const float* left, Index left_stride, const float* right, Index right_stride) {
  _tile_loadd(4, left, 4 * left_stride);
  _tile_stream_loadd(6, right, 4 * right_stride);
  Dot::template multiply_add_registers<0, 4, 6>();
  if (Wide) {
    _tile_stream_loadd(7, right + kSide, 4 * right_stride);
    Dot::template multiply_add_registers<1, 4, 7>();
  }
  if (Tall) {
    _tile_loadd(5, left + kSide * left_stride, 4 * left_stride);
    Dot::template multiply_add_registers<2, 5, 6>();
    if (Wide) Dot::template multiply_add_registers<3, 5, 7>();
  }
}

// Up to 32 rows of the sum.
struct Strip {
  const Product* products;
  const Tail* tails;
  Index count;
  Index row;
  Target c;
};

// Up to 32 columns of a strip. Meanwhile it fetches some left rows of the next strip.
template <class Dot, bool Tall, bool Wide>
void multiply_square(const Strip& strip, Index column, Index first_ahead, Index rows_ahead) {
  float* upper = strip.c.data + strip.row * strip.c.stride + column;
  float* lower = upper + Tall * kSide * strip.c.stride;
  const Index bytes = 4 * strip.c.stride;
  asm volatile("" ::: "memory");  // GCC's intrinsics do not say that they touch memory
  if (strip.c.add) {
    _tile_loadd(0, upper, bytes);
    if (Wide) _tile_loadd(1, upper + kSide, bytes);
    if (Tall) _tile_loadd(2, lower, bytes);
    if (Tall && Wide) _tile_loadd(3, lower + kSide, bytes);
  } else {
    _tile_zero(0);
    if (Wide) _tile_zero(1);
    if (Tall) _tile_zero(2);
    if (Tall && Wide) _tile_zero(3);
  }
  for (Index i = 0; i < strip.count; ++i) {
    const auto [a, b, words] = strip.products[i];
    const float* left = a.data + strip.row * a.row_stride;
    const float* right = b.data + column / kPanel * b.panel_stride + column % kPanel;
    Index word = 0;
    for (; word + kSide <= words; word += kSide, right += kSide * b.inner_stride) {
      add_step<Dot, Tall, Wide>(left + word, a.row_stride, right, b.inner_stride);
      for (Index r = 0; r < rows_ahead; ++r) __builtin_prefetch(left + (first_ahead + r) * a.row_stride + word, 0, 2);
    }
    if (word < words) add_step<Dot, Tall, Wide>(strip.tails[i], kSide, right, b.inner_stride);
  }
  _tile_stored(0, upper, bytes);
  if (Wide) _tile_stored(1, upper + kSide, bytes);
  if (Tall) _tile_stored(2, lower, bytes);
  if (Tall && Wide) _tile_stored(3, lower + kSide, bytes);
  asm volatile("" ::: "memory");
}

template <class Dot>
PYFACT_INLINE auto square_for(bool tall, bool wide) {
  if (tall) return wide ? multiply_square<Dot, true, true> : multiply_square<Dot, true, false>;
  return wide ? multiply_square<Dot, false, true> : multiply_square<Dot, false, false>;
}

inline void copy_tail(const Product& product, Index row, Index height, Tail& tail) {
  const Index words = product.words % kSide;
  const float* source = product.a.data + product.words - words;
  for (Index i = 0; words && i < height; ++i)
    store(tail + i * kSide, load(source + (row + i) * product.a.row_stride, words));
}

}  // namespace registers

struct AmxTile {
  static constexpr Index kRows = 2 * registers::kSide;
  static constexpr Index kColumns = 2 * registers::kSide;
  static constexpr Index kStepWords = registers::kSide;
  static constexpr bool kTakesAnyStrides = false;
  static constexpr bool kOutrunsPacking = true;

  template <class Dot>
  static void multiply(Index rows, Index columns, const Product* products, Index count, Target c) {
    using namespace registers;
    alignas(64) Tail tails[kMostProducts];
    const Index rows_ahead = ceil_div(kRows, ceil_div(columns, kColumns));
    for (Index row = 0; row < rows; row += kRows) {
      const Index height = min(kRows, rows - row);
      set_height(height);
      for (Index i = 0; i < count; ++i) copy_tail(products[i], row, height, tails[i]);
      const Strip strip{.products = products, .tails = tails, .count = count, .row = row, .c = c};
      Index ahead = kRows;
      for (Index column = 0; column < columns; column += kColumns, ahead += rows_ahead) {
        const auto square = square_for<Dot>(height > kSide, columns - column > kSide);
        square(strip, column, ahead, min(rows_ahead, 2 * kRows - ahead));
      }
    }
  }
};

}  // namespace pyfact::PYFACT_LEVEL
