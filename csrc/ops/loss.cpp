// A running softmax over slices of the vocabulary. A row of a slice is read twice, and stays in L1 in between.
#include "ops/loss.h"

#include "matrix.h"
#include "parallel.h"

namespace pyfact::PYFACT_LEVEL {
namespace {

PYFACT_INLINE Vec squash(Vec x) {
  const Vec small = exp2_negative(-2 * kLog2E * larger(x, -x));
  const Vec size = (1.f - small) / (1.f + small);
  return x < 0.f ? -size : size;
}

template <bool Capped>
void tally_row(const LossSlice& s, Index row) {
  float* y = floats_of(s.y) + row * s.y.row_stride;
  const Index width = s.y.columns;
  const Index label = s.labels[row] - s.start;
  const bool has_label = 0 <= label && label < width;
  const std::int32_t skipped = has_label ? label : -1;
  const float scale = s.scale;
  const float gain = Capped ? s.cap : scale;
  Tally& tally = s.tallies[row];
  if (has_label) tally.picked = y[label];

  const auto other_logits = [&](Vec v, Index i, Index n) __attribute__((always_inline)) {
    return first_lanes(lane_numbers() == std::int32_t(skipped - i) ? splat(-kInfinity) : v * gain, n, -kInfinity);
  };
  Vec tops = splat(tally.top);
  for_vectors(width, PYFACT_LANES_BODY(i, n) {
    Vec v = load(y + i, n);
    if (Capped) {
      v = squash(v * scale);
      store(y + i, v, n);
    }
    tops = larger(other_logits(v, i, n), tops);
  });
  const float top = largest(tops);

  const Row shares = row_of(s.shares, row);
  Vec total = {};
  Vec moment = {};
  for_vectors(width, PYFACT_LANES_BODY(i, n) {
    const Vec v = load(y + i, n);
    const Vec logits = other_logits(v, i, n);
    const Vec share = exp2_negative((logits - top) * kLog2E);
    total += share;
    moment += share > 0.f ? share * logits : Vec{};
    if (shares) shares.set(i, Capped ? share * (gain * scale) * (1.f - v * v) : share * gain, n);
  });

  const float fade = exp2_negative(splat((tally.top - top) * kLog2E))[0];
  if (s.pull.data && fade != 1) copy_row(row_of(s.pull, row), s.pull.columns, row_of(s.pull, row), fade);
  tally.top = top;
  tally.total = tally.total * fade + sum(total);
  tally.moment = tally.moment * fade + sum(moment);
}

}  // namespace

void tally_slice(const LossSlice& s, int threads) {
  parallel(s.y.rows, threads_for(s.y.rows * s.y.columns, threads), [&](Index, Index first, Index last) {
    for (Index row = first; row < last; ++row) s.is_capped ? tally_row<true>(s, row) : tally_row<false>(s, row);
  });
}

}  // namespace pyfact::PYFACT_LEVEL
