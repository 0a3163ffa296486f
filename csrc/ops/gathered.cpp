// The way down to a mixed batch's narrow array. A run is too short to repay packing its factors, so they are read as
// they lie, and each sum is taken along the vectors: no lane idles, however small the rank.
#include "ops/gathered.h"

#include "gemm/expand.h"
#include "ops/row_tiles.h"

namespace pyfact::PYFACT_LEVEL {
namespace {

constexpr Index kRankTile = 16;                 // the most that a down record has
constexpr int kRanks = 4, kRows = kLanes / kRanks;  // as many sums as a vector has lanes

// Lane i of the result is the sum of vector i.
PYFACT_INLINE Vec sums_of(Vec (&vectors)[kLanes]) {
  PYFACT_EACH(round, kHalvings) {
    const int half = kLanes / 2 >> round;
    PYFACT_EACH(i, half) vectors[i] = fold(vectors[i], vectors[i + half]);
  }
  return vectors[0];
}

// out[Height, kRanks] = x weight^T. Ranks that the weight lacks repeat its last.
template <int Height>
void dots(const float* x, Index stride, const float* weight, Index ranks, Index span, float* out) {
  Vec sums[kLanes] = {};
  const float* rows[kRanks];
  PYFACT_EACH(j, kRanks) rows[j] = weight + min(j, ranks - 1) * span;
  for_vectors(span, PYFACT_LANES_BODY(k, n) {
    Vec left[Height];
    PYFACT_EACH(i, Height) left[i] = load(x + i * stride + k, n);
    PYFACT_EACH(j, kRanks) {
      const Vec right = load(rows[j] + k, n);
      PYFACT_EACH(i, Height) sums[i * kRanks + j] += left[i] * right;
    }
  });
  float totals[kLanes];
  store(totals, sums_of(sums));
  PYFACT_EACH(i, Height) std::memcpy(out + i * kRankTile, totals + i * kRanks, kRanks * sizeof(float));
}

// t = act(z weight^T + bias), for one tile of rows.
void take_down(const DownRecord& down, const float* values, const Matrix& z, const Matrix& t) {
  float sums[kTileRows * kRankTile];
  for (Index row = 0, height; row < z.rows; row += height) {
    height = z.rows - row >= kRows ? kRows : 1;
    for (Index rank = 0; rank < down.rank; rank += kRanks)
      (height == 1 ? dots<1> : dots<kRows>)(floats_of(z) + row * z.row_stride + down.start, z.row_stride,
                                            values + down.weight + rank * down.span, down.rank - rank, down.span,
                                            sums + row * kRankTile + rank);
  }
  with_activation(Activation(down.activation), [&](auto activate) {
    for (Index row = 0; row < z.rows; ++row)
      for_vectors(down.rank, PYFACT_LANES_BODY(i, n) {
        const Vec sum = load(sums + row * kRankTile + i, n);
        row_of(t, row).set(i, activate(down.bias ? sum + load(values + down.bias + i, n) : sum).value, n);
      });
  });
}

}  // namespace

// z = prologue(x), and each row's t from its own adapter. A row whose adapter lacks a site leaves that part of t alone.
void shrink(const Prologue& p, const Gathered& g, const GemmInput& out, int threads) {
  const Index width = output_width(p);
  threads = threads_for(p.x.rows * width * ceil_div(g.t.columns + 1, kRanks), threads);
  const Activations activations(p, out, threads);
  const bool widens = out.type != Type::f32;
  const Tiles widened(widens ? width : 0, threads);

  const auto take_tile = [&](Index thread, const Run& run, Index row, Index rows) {
    const Matrix z = activations.compute(thread, row, rows);
    const Matrix tile = widens ? widened.of(thread, rows) : z;
    if (widens) copy(z, tile);
    for (Index index = 0; index < g.site_count; ++index)
      for (const DownRecord& down : run.downs(g.sites[index].number))
        take_down(down, run.values, tile, part_of(g.t, row, rows, index * g.depth + down.slot, down.rank));
  };
  parallel(p.x.rows, threads, [&](Index thread, Index begin, Index end) {
    for_runs(g, begin, end, [&](const Run& run, Index first, Index rows) {
      for (Index row = 0; row < rows; row += kTileRows) take_tile(thread, run, first + row, min(kTileRows, rows - row));
    });
  });
}

}  // namespace pyfact::PYFACT_LEVEL
