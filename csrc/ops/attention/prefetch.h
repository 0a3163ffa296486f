// A head's rows are short and far apart, so the hardware does not fetch them ahead. They are listed before a tile, and
// asked for a few at a time while it is worked on.
#pragma once

#include "ops/attention/tiles.h"

namespace pyfact::PYFACT_LEVEL::attention {

class Prefetcher {
 public:
  explicit Prefetcher(const Tiling& t) : t_(t) {}

  void clear() { next_ = count_ = 0; }

  // Of an array laid out as q is.
  void add_queries(const Matrix& m, const Tile& tile) {
    for (Index i = 0; i < tile.count; ++i) add(t_.query_row(m, tile, i));
  }

  // Of an array laid out as k is: the part of a group's rows that falls to this tile.
  void add_keys(const Matrix& m, Index group, const Tile& tile) {
    const Matrix rows = t_.of_group(m, group);
    const Index queries = t_.a.queries * t_.a.heads / t_.a.key_heads;
    const Index end = (tile.first + tile.count) * t_.keys / queries;
    for (Index key = tile.first * t_.keys / queries; key < end; ++key) add(row_of(rows, key));
  }

  PYFACT_INLINE void fetch_some() {
    const Index end = min(next_ + kRowsAtOnce, count_);
    for (Index i = next_; i < end; ++i) rows_[i].prefetch(t_.width);
    next_ = end;
  }

 private:
  static constexpr Index kMostRows = 8 * kQueries;
  static constexpr Index kRowsAtOnce = 2 * kLanes;

  void add(Row row) {
    if (count_ < kMostRows) rows_[count_++] = row;
  }

  const Tiling& t_;
  Index next_ = 0, count_ = 0;
  Row rows_[kMostRows];
};

}  // namespace pyfact::PYFACT_LEVEL::attention
