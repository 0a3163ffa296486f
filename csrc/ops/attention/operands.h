// Attention's arrays as operands of its products. Scores are [keys, kQueries]: a query is a lane, so the softmax needs
// no sum across a vector, and k and v are left operands, which are packed once for a group.
#pragma once

#include "gemm/pack.h"
#include "ops/attention/tiles.h"

namespace pyfact::PYFACT_LEVEL::attention {

// Of a block, whose operands then fit in the L1 cache.
template <class Dot>
constexpr Index kKeys = 64 * Dot::kEntries;

template <class Dot>
constexpr Index kScores = kKeys<Dot> * kQueries;

// Keys are taken in pairs. An odd last one is followed by a key of zeros, which no query sees.
constexpr Index in_pairs(Index keys) { return round_up(keys, 2); }

// The blocks that hold a tile's keys. They are cut at multiples of kKeys.
template <class Dot>
class Blocks {
 public:
  explicit Blocks(const Tile& tile) : keys_{tile.keys.begin / kStep * kStep, in_pairs(tile.keys.end)} {}

  Index count() const { return ceil_div(keys_.end, kKeys<Dot>) - keys_.begin / kKeys<Dot>; }

  Range operator[](Index i) const {
    const Index start = (keys_.begin / kKeys<Dot> + i) * kKeys<Dot>;
    return {max(start, keys_.begin), min(start + kKeys<Dot>, keys_.end)};
  }

 private:
  static constexpr Index kStep = in_pairs(Dot::RegisterTile::kStepWords * Dot::kEntries);
  Range keys_;
};

// A group's k or v, as [keys, width].
template <class Dot>
class ByKey {
 public:
  explicit ByKey(const Tiling& t)
      : stride_(round_up(words_in<Dot>(t.width), kLanes)), words_(in_pairs(t.keys) * stride_) {}

  void pack(const Matrix& m) const {
    pack_left<Dot>(Dense{m}, words_[0], stride_);
    if (m.rows % 2) std::memset(words_[0] + m.rows * stride_, 0, stride_ * sizeof(float));
  }

  Left of(Range block) const { return {words_[0] + block.begin * stride_, stride_}; }

 private:
  Index stride_;
  Buffer words_;
};

// A group's k or v, as [width, keys] for each block.
template <class Dot>
class ByColumn {
 public:
  explicit ByColumn(const Tiling& t)
      : block_size_(t.width * kStride), words_(ceil_div(t.keys, kKeys<Dot>) * block_size_) {}

  void pack(const Matrix& m) const {
    for (Index first = 0; first < m.rows; first += kKeys<Dot>) {
      const Matrix block = part_of(m, first, min(kKeys<Dot>, m.rows - first), 0, m.columns);
      pack_left<Dot>(Dense{transposed(block)}, words_[0] + first / kKeys<Dot> * block_size_, kStride);
    }
  }

  Left of(Range block) const {
    return {words_[0] + block.begin / kKeys<Dot> * block_size_ + words_in<Dot>(block.begin % kKeys<Dot>), kStride};
  }

 private:
  static constexpr Index kStride = words_in<Dot>(kKeys<Dot>);
  Index block_size_;
  Buffer words_;
};

// A tile's rows of q or of dout, as right operands.
template <class Dot>
class QueryRows {
 public:
  explicit QueryRows(const Tiling& t)
      : t_(t),
        gathered_(kQueries * t.width),
        by_column_(packed_size(padded_words<Dot>(t.width), kQueries)),
        by_query_(packed_size(padded_words<Dot>(kQueries), t.width)) {}

  void gather(const Matrix& m, const Tile& tile) {
    rows_ = matrix_of(gathered_[0], tile.count, t_.width, t_.width);
    rows_.type = m.type;
    for (Index i = 0; i < tile.count; ++i)
      std::memcpy(row_of(rows_, i).data, t_.query_row(m, tile, i).data, t_.width * size_of(m.type));
  }

  Right by_column() const { return pack_right<Dot>(Dense{rows_}, by_column_[0]); }             // [width, queries]
  Right by_query() const { return pack_right<Dot>(Dense{transposed(rows_)}, by_query_[0]); }  // [queries, width]

 private:
  const Tiling& t_;
  Buffer gathered_, by_column_, by_query_;
  Matrix rows_;
};

// Two vectors' entries, in order, as words.
template <class Dot>
PYFACT_INLINE void store_words(float* words, Vec first, Vec second) {
  float entries[2 * kLanes];
  store(entries, first);
  store(entries + kLanes, second);
  PYFACT_EACH(i, 2 / Dot::kEntries) {
    store(words + i * kLanes, Dot::words_along(row_of(entries), i * kLanes, Dot::kEntries * kLanes));
  }
}

// Two neighbouring keys' scores, into a right operand of [keys, kQueries].
template <class Dot>
PYFACT_INLINE void store_key_pair(float* operand, Index key, Index query, Vec first, Vec second) {
  float* at = operand + key / Dot::kEntries * kQueries + query;
  if (Dot::kEntries == 2) return store_words<Dot>(at, zip<false>(first, second), zip<true>(first, second));
  store(at, first);
  store(at + kQueries, second);
}

// sums [width, kQueries] = or += left [width, keys] times what `store_key_pair` has filled.
template <class Dot>
void sum_over_keys(const Tiling& t, const Tile& tile, Range block, Left left, float* operand, Target sums) {
  const Index words = words_in<Dot>(block.size());
  std::memset(operand + words * kQueries, 0, (padded_words<Dot>(block.size()) - words) * kQueries * sizeof(float));
  multiply<Dot>(t.width, tile.padded, words, left, {operand, kQueries}, sums);
}

// Such sums, times each query's factor, to the tile's rows of `m`.
inline void scatter(const Tiling& t, const Tile& tile, const float* sums, const float* factors, const Matrix& m) {
  for (Index query = 0; query < tile.count; query += kLanes) {
    const Index queries = min(kLanes, tile.count - query);
    const Vec factor = load(factors + query);
    Row rows[kLanes];
    for (Index i = 0; i < queries; ++i) rows[i] = t.query_row(m, tile, query + i);
    for_vectors(t.width, PYFACT_LANES_BODY(column, n) {
      Vec square[kLanes];
      PYFACT_EACH(i, kLanes) square[i] = i < n ? load(sums + (column + i) * kQueries + query) * factor : Vec{};
      transpose(square);
      for (Index i = 0; i < queries; ++i) rows[i].set(column, square[i], n);
    });
  }
}

}  // namespace pyfact::PYFACT_LEVEL::attention
