// The GEMM's epilogue, on sums that are still in cache.
#pragma once

#include "gemm/expand.h"
#include "gemm/gemm.h"

namespace pyfact::PYFACT_LEVEL {

inline void finish_any(const Gemm& g, Range rows, Range columns, const float* sums, Index stride) {
  const Row bias = row_of(g.bias, 0, columns.begin);
  for (Index row = rows.begin; row < rows.end; ++row, sums += stride) {
    const Row out = row_of(g.out, row, columns.begin);
    const Row start = row_of(g.start, row, columns.begin);
    const Row residual = row_of(g.residual, row, columns.begin);
    const RowScaling scaling(g.scaling, row, columns.begin);
    for_vectors(columns.size(), PYFACT_LANES_BODY(i, n) {
      Vec v = load(sums + i, n);
      if (start) v += start.get(i, n);
      if (bias) v += bias.get(i, n);
      v = scaling.apply(v, i, n);
      out.set(i, residual ? v + residual.get(i, n) : v, n);
    });
  }
}

// Nothing but a bias and a residual, in the output's type.
inline bool is_usual(const Gemm& g) {
  const auto fits = [&](const Matrix& m) { return !m.data || m.type == g.out.type; };
  const Scaling& s = g.scaling;
  const bool scales = s.factor != 1 || s.gain.data || s.keep.data || s.sample_gain;
  return !scales && !g.start.data && fits(g.bias) && fits(g.residual);
}

// The same with no test in its loop. Beside a product in int8, those tests would take a twentieth of the time.
template <Type kType, bool kHasBias, bool kHasResidual>
void finish_usual(const Gemm& g, Range rows, Range columns, const float* sums, Index stride) {
  const Row bias{row_of(g.bias, 0, columns.begin).data, kType};
  for (Index row = rows.begin; row < rows.end; ++row, sums += stride) {
    const Row out{row_of(g.out, row, columns.begin).data, kType};
    const Row residual{row_of(g.residual, row, columns.begin).data, kType};
    for_vectors(columns.size(), PYFACT_LANES_BODY(i, n) {
      Vec v = load(sums + i, n);
      if (kHasBias) v += bias.get(i, n);
      if (kHasResidual) v += residual.get(i, n);
      out.set(i, v, n);
    });
  }
}

template <Type kType>
PYFACT_INLINE auto usual_finish_for(const Gemm& g) {
  if (g.bias.data) return g.residual.data ? finish_usual<kType, true, true> : finish_usual<kType, true, false>;
  return g.residual.data ? finish_usual<kType, false, true> : finish_usual<kType, false, false>;
}

inline void finish(const Gemm& g, Range rows, Range columns, float* sums, Index stride) {
  if (g.gathered) expand(*g.gathered, rows.begin, rows.end, columns.begin, columns.end, sums, stride);
  auto loop = finish_any;
  if (is_usual(g) && g.out.type == Type::f32) loop = usual_finish_for<Type::f32>(g);
  if (is_usual(g) && g.out.type == Type::bf16) loop = usual_finish_for<Type::bf16>(g);
  loop(g, rows, columns, sums, stride);
}

inline void prefetch_for_finish(const Gemm& g, Range rows, Range columns) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    row_of(g.out, row, columns.begin).prefetch(columns.size());
    row_of(g.residual, row, columns.begin).prefetch(columns.size());
  }
}

}  // namespace pyfact::PYFACT_LEVEL
