// The products of a tile of rows with an update's factors. Their operands are in the Dot's type, and their sums in fp32.
#pragma once

#include "gemm/pack.h"
#include "ops/linear.h"
#include "ops/row_tiles.h"

namespace pyfact::PYFACT_LEVEL {

inline Index narrow_width(const Side& side) { return side.count * side.rank; }
inline Index factor_count(const Side& side) { return side.per_block ? side.count : side.count > 0; }
inline Matrix columns_of(const Matrix& m, Block block) { return part_of(m, 0, m.rows, block.column, block.width); }

// narrow_a = wide_a factor_a
template <class Dot>
class Projection {
 public:
  Projection(const Side& side, int threads)
      : side_(side),
        words_(padded_words<Dot>(side.block)),
        packed_(side.count ? packed_size(words_, side.rank) : 0, factor_count(side)),
        lefts_(words_, threads),
        sums_(side.rank, threads) {
    for (Index n = 0; n < factor_count(side); ++n) {
      const Matrix factor = matrix_of(side.factor + n * side.block * side.rank, side.block, side.rank, side.rank);
      pack_right<Dot>(Dense{transposed(factor)}, packed_[n]);
    }
  }

  void apply(Index thread, const Matrix& wide, const Matrix& narrow) const {
    const Index rank = side_.rank;
    const Matrix sums = sums_.of(thread, wide.rows);
    for (Index a = 0; a < side_.count; ++a) {
      const Block block = side_.blocks[a];
      const Left left = as_words(thread, columns_of(wide, block));
      const Right right = packed_right(packed_[side_.per_block ? a : 0], words_, rank);
      const Target target{.data = floats_of(sums), .stride = sums.row_stride};
      multiply<Dot>(wide.rows, round_up(rank, kLanes), words_in<Dot>(block.width), left, right, target);
      copy(sums, columns_of(narrow, {.column = a * rank, .width = rank}));
    }
  }

 private:
  Left as_words(Index thread, const Matrix& m) const {
    if (lies_in_words(m, Dot::kType)) return {.data = floats_of(m), .row_stride = m.row_stride / Dot::kEntries};
    const Matrix words = lefts_.of(thread, m.rows);
    pack_left<Dot>(Dense{m}, floats_of(words), words.row_stride);
    return {.data = floats_of(words), .row_stride = words.row_stride};
  }

  const Side& side_;
  const Index words_;
  const Buffer packed_;
  const Tiles lefts_;
  const Tiles sums_;
};

// The core as one [t's width, h's width] matrix, or its transpose. Its slice b is [t's width, up.rank].
// It is so small that it stays in fp32.
class Core {
 public:
  Core(const Update& u, bool backward)
      : update_(u), backward_(backward), t_width_(narrow_width(u.down)), packed_(slice_size(), u.up.count) {
    for (Index b = 0; u.core && b < u.up.count; ++b) {
      const Matrix slice = matrix_of(u.core + b * t_width_ * u.up.rank, t_width_, u.up.rank, u.up.rank);
      pack_right<F32>(Dense{backward ? slice : transposed(slice)}, packed_[b]);
    }
  }

  void apply(const Matrix& source, const Matrix& target) const {
    const Index rank = update_.up.rank;
    for (Index b = 0; b < update_.up.count; ++b)
      if (backward_)
        multiply<F32>(source.rows, t_width_, rank, {floats_of(source) + b * rank, source.row_stride},
                      packed_right(packed_[b], rank, t_width_), {floats_of(target), target.row_stride, b > 0});
      else
        multiply<F32>(source.rows, rank, t_width_, {floats_of(source), source.row_stride},
                      packed_right(packed_[b], t_width_, rank), {floats_of(target) + b * rank, target.row_stride});
  }

 private:
  Index slice_size() const {
    if (!update_.core) return 0;
    return backward_ ? packed_size(update_.up.rank, t_width_) : packed_size(t_width_, update_.up.rank);
  }

  const Update& update_;
  const bool backward_;
  const Index t_width_;
  const Buffer packed_;
};

// Each thread's sums of wide^T narrow: `count` matrices of [height, rank], for `out`.
// They are kept transposed, so that the vectors run along the wide side and no lane idles, however small the rank.
template <class Dot>
class OuterSums {
 public:
  OuterSums(float* out, Index count, Index height, Index rank, int threads)
      : out_(out),
        count_(count),
        height_(height),
        rank_(rank),
        stride_(round_up(height, 32) + 16),
        sums_(out ? count * rank * stride_ : 0, threads),
        lefts_(out ? rank * kWords : 0, threads),
        rights_(out ? kColumns * kWords : 0, threads) {}

  void add(Index thread, Index n, const Matrix& wide, const Matrix& narrow) const {
    if (!out_) return;
    const Matrix slot = columns_of(narrow, {.column = n * rank_, .width = rank_});
    pack_left<Dot>(Dense{transposed(slot)}, lefts_[thread], kWords);
    const Left left{.data = lefts_[thread], .row_stride = kWords};
    float* sums = sums_[thread] + (count_ == 1 ? 0 : n) * rank_ * stride_;
    for (Index column = 0; column < wide.columns; column += kColumns) {
      const Matrix part = columns_of(wide, {.column = column, .width = min(kColumns, wide.columns - column)});
      const Right right = pack_right<Dot>(Dense{transposed(part)}, rights_[thread]);
      const Target target{.data = sums + column, .stride = stride_, .add = true};
      multiply<Dot>(rank_, round_up(part.columns, kLanes), words_in<Dot>(wide.rows), left, right, target);
    }
  }

  void write() const {
    if (!out_) return;
    const float* total = sums_.total();
    for (Index n = 0; n < count_; ++n)
      for (Index i = 0; i < height_; ++i)
        for (Index r = 0; r < rank_; ++r) out_[(n * height_ + i) * rank_ + r] = total[(n * rank_ + r) * stride_ + i];
  }

 private:
  static constexpr Index kWords = round_up(padded_words<Dot>(kTileRows), kLanes);
  static constexpr Index kColumns = 4096 / kWords;  // packed at a time, within L1

  float* const out_;
  const Index count_;
  const Index height_;
  const Index rank_;
  const Index stride_;
  const ZeroedBuffer sums_;
  const Buffer lefts_;
  const Buffer rights_;
};

}  // namespace pyfact::PYFACT_LEVEL
