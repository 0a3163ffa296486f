// Tiles of whole rows, which stay in a thread's cache while a pass takes its steps on them.
#pragma once

#include "ops/prologue.h"
#include "ops/rounding.h"
#include "parallel.h"

namespace pyfact::PYFACT_LEVEL {

constexpr Index kTileRows = 32;

inline Matrix rows_of(const Matrix& m, Index row, Index rows) { return part_of(m, row, rows, 0, m.columns); }

// Calls body(thread, first row, rows).
template <class Body>
void for_tiles(Index rows, int threads, Body body) {
  parallel(rows, threads, [&](Index thread, Index begin, Index end) {
    for (Index row = begin; row < end; row += kTileRows) body(thread, row, min(kTileRows, end - row));
  });
}

// One for each thread. Rows are padded to whole vectors, and spaced so as not to share cache sets.
class Tiles {
 public:
  Tiles(Index width, int threads, Type type = Type::f32)
      : width_(width),
        type_(type),
        stride_words_(round_up(ceil_div(width * size_of(type), sizeof(float)), 32) + 16),
        buffer_(width ? kTileRows * stride_words_ : 0, threads) {}

  Matrix of(Index thread, Index rows) const {
    return {
        .data = reinterpret_cast<char*>(buffer_[thread]),
        .type = type_,
        .rows = rows,
        .columns = width_,
        .row_stride = stride_words_ * Index(sizeof(float)) / size_of(type_),
    };
  }

 private:
  Index width_;
  Type type_;
  Index stride_words_;
  Buffer buffer_;
};

// The prologue's output, a tile at a time: in z if that is wanted, else in x if it is x, else in the thread's cache.
class Activations {
 public:
  Activations(const Prologue& p, const GemmInput& out, int threads)
      : p_(p),
        out_(out),
        is_x_(!out.z.data && is_identity(p) && p.x.type == out.type),
        tiles_(is_x_ || out.z.data ? 0 : output_width(p), threads, out.type),
        rotated_(out.rounding.values.columns, threads) {}

  bool is_x() const { return is_x_; }

  Matrix tile(Index thread, Index row, Index rows) const {
    if (is_x_) return rows_of(p_.x, row, rows);
    return out_.z.data ? rows_of(out_.z, row, rows) : tiles_.of(thread, rows);
  }

  // Fills the tile, and these rows of the GEMM's input.
  Matrix compute(Index thread, Index row, Index rows) const {
    const Matrix z = tile(thread, row, rows);
    for (Index i = 0; i < rows; ++i) {
      if (p_.gamma.data) measure_row(p_, row + i);
      if (!is_x_) apply_prologue(p_, row + i, row_of(z, i));
      if (out_.rounding.scales) round_row(out_.rounding, row + i, row_of(z, i), rotated_[thread]);
    }
    return z;
  }

 private:
  const Prologue& p_;
  const GemmInput out_;
  const bool is_x_;
  const Tiles tiles_;
  const Buffer rotated_;
};

}  // namespace pyfact::PYFACT_LEVEL
