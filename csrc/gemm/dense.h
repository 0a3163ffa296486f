// A Source reads a stored operand as [outer, inner], where the sum runs along `inner`: so a left operand as it is, and
// a right one transposed. Either index may be the contiguous one, so one copy of a weight serves both directions.
// `Dense` shows what a Source has.
#pragma once

#include "gemm/gemm.h"
#include "matrix.h"

namespace pyfact::PYFACT_LEVEL {

inline bool has_contiguous_rows(const Matrix& m) { return m.column_stride == 1 || m.columns == 1; }

// Entries that are plain numbers of any `Type`.
struct Dense {
  // Entries as they lie in memory. A Dot copies `data` if `type` is its own, and otherwise takes floats from `get`.
  // The GEMM also calls `address` and `prefetch`.
  using Line = Row;

  static constexpr Index kColumnStep = 1;  // of the output: so many columns can only be computed together

  // A Source whose sums are not yet the floats that they stand for has a function here, as `Rotated` does.
  static constexpr auto to_floats = nullptr;

  Matrix values;

  static Dense part(const Weight& weight, Range outer, Range inner) {
    return {part_of(transposed(weight.values), outer.begin, outer.size(), inner.begin, inner.size())};
  }

  PYFACT_INLINE Index outer_size() const { return values.rows; }
  PYFACT_INLINE Index inner_size() const { return values.columns; }
  PYFACT_INLINE Index outer_stride() const { return values.row_stride; }
  PYFACT_INLINE bool inner_is_contiguous() const { return has_contiguous_rows(values); }

  // From this entry on, along the contiguous index.
  PYFACT_INLINE Line line(Index outer, Index inner) const { return row_of(values, outer, inner); }
};

}  // namespace pyfact::PYFACT_LEVEL
