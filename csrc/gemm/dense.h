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

  // Turns finished sums, for these rows and columns of the output, into the floats that they stand for.
  // `term` is the last that was added to them. Here they are those floats already.
  static void to_floats(const Term& /* term */, Range /* rows */, Range /* columns */, Target /* sums */) {}
};

}  // namespace pyfact::PYFACT_LEVEL
