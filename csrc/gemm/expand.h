// The way up from a mixed batch's narrow array. The GEMM takes it while a strip of its sums is still in cache.
#pragma once

#include "gemm/tile.h"
#include "matrix.h"
#include "ops/gathered.h"

namespace pyfact::PYFACT_LEVEL {

// Calls body(run, first row, rows) for each run that has rows in [begin, end).
template <class Body>
void for_runs(const Gathered& g, Index begin, Index end, Body body) {
  const Run* run = g.runs;
  for (Index count = g.run_count; count > 1; count -= count / 2)
    if (run[count / 2].begin * g.rows_per_share <= begin) run += count / 2;
  for (; begin < end; ++run) {
    const Index rows = min(run->end * g.rows_per_share, end) - begin;
    body(*run, begin, rows);
    begin += rows;
  }
}

// sums += t core weight + bias, for `width` of the record's columns from `first` on.
inline void add_up(const UpRecord& up, const float* values, Left t, Index rows, Index first, Index width, Target sums) {
  constexpr Index kRows = 32;
  const float* weight = values + up.weight + first;
  if (!up.core) multiply<F32>(rows, width, up.rank, t, {weight, up.width}, sums);
  for (Index row = 0; up.core && row < rows; row += kRows)
    for (Index rank = 0; rank < up.rank; rank += kPanel) {
      float h[kRows * kPanel];
      const Index height = min(kRows, rows - row);
      const Index ranks = min(kPanel, up.rank - rank);
      const Left t_rows{t.data + row * t.row_stride, t.row_stride};
      const Target sum_rows{.data = sums.data + row * sums.stride, .stride = sums.stride, .add = true};
      multiply<F32>(height, ranks, up.depth, t_rows, {values + up.core + rank, up.rank}, {h, kPanel});
      multiply<F32>(height, width, ranks, {h, kPanel}, {weight + rank * up.width, up.width}, sum_rows);
    }
  for (Index row = 0; up.bias && row < rows; ++row) {
    float* at = sums.data + row * sums.stride;
    for_vectors(width, PYFACT_LANES_BODY(i, n) { store(at + i, load(at + i, n) + load(values + up.bias + first + i, n), n); });
  }
}

// `sums` holds these rows and columns of the output. Each row gains its own adapter's update.
inline void expand(const Gathered& g, Index row_begin, Index row_end, Index column_begin, Index column_end, float* sums, Index stride) {
  for_runs(g, row_begin, row_end, [&](const Run& run, Index row, Index rows) {
    for (Index index = 0; index < g.site_count; ++index)
      for (const UpRecord& up : run.ups(g.sites[index].number)) {
        const Index column = g.sites[index].column + up.column;
        const Index begin = max(column, column_begin), end = min(column + up.width, column_end);
        if (begin >= end) continue;
        const Left t{floats_of(g.t) + row * g.t.row_stride + index * g.depth + up.slot, g.t.row_stride};
        add_up(up, run.values, t, rows, begin - column, end - begin, {sums + (row - row_begin) * stride + begin - column_begin, stride, true});
      }
  });
}

}  // namespace pyfact::PYFACT_LEVEL
