// What a linear does to whole rows on either side of its GEMM, over row tiles that stay in cache: the prologue, and
// the steps of the update that lead into rank space. The GEMM takes the steps that lead out of it.
#include "ops/linear.h"

#include "gemm/pack.h"
#include "ops/prologue.h"
#include "parallel.h"

namespace pyfact::PYFACT_LEVEL {
namespace {

constexpr Index kTileRows = 24;
constexpr Update kNoUpdate{};

Index narrow_width(const Side& side) { return side.count * side.rank; }
Index factor_count(const Side& side) { return side.per_block ? side.count : side.count > 0; }

// Per-thread fp32 tiles. Their rows are spaced so as not to share cache sets.
class Tiles {
 public:
  Tiles(Index width, int threads) : width_(width), stride_(round_up(width, 32) + 16), buffer_(kTileRows * stride_, threads) {}
  Matrix of(Index thread, Index rows) const { return matrix_of(buffer_[thread], rows, width_, stride_); }

 private:
  Index width_, stride_;
  Buffer buffer_;
};

// Tiles that serve as right operands, which are read in whole vectors.
class NarrowTiles {
 public:
  NarrowTiles(Index width, int threads) : width_(width), buffer_(kTileRows * width, threads) {}
  Matrix of(Index thread, Index rows) const { return matrix_of(buffer_[thread], rows, width_, width_); }

 private:
  Index width_;
  ZeroedBuffer buffer_;
};

Matrix rows_of(const Matrix& m, Index row, Index rows) { return part_of(m, row, rows, 0, m.columns); }
bool is_f32(const Matrix& m) { return m.data && m.type == Type::f32; }
Left left_of(const Matrix& tile, Index column = 0) { return {floats_of(tile) + column, tile.row_stride}; }

// narrow_a = wide_a factor_a
class Projection {
 public:
  explicit Projection(const Side& side)
      : side_(side), packed_(side.count ? packed_size(side.block, side.rank) : 0, factor_count(side)) {
    for (Index n = 0; n < factor_count(side); ++n) {
      const Matrix factor = matrix_of(side.factor + n * side.block * side.rank, side.block, side.rank, side.rank);
      pack_right<F32>(Dense{transposed(factor)}, packed_[n]);
    }
  }

  void apply(const Matrix& wide, const Matrix& narrow) const {
    for (Index a = 0; a < side_.count; ++a)
      multiply<F32>(wide.rows, side_.rank, side_.blocks[a].width, left_of(wide, side_.blocks[a].column),
                    packed_right(packed_[side_.per_block ? a : 0], side_.block, side_.rank),
                    {floats_of(narrow) + a * side_.rank, narrow.row_stride});
  }

 private:
  const Side& side_;
  Buffer packed_;
};

// The core as one [t's width, h's width] matrix, or its transpose. Its slice b is [t's width, up.rank].
class Core {
 public:
  Core(const Update& u, bool backward)
      : update_(u), backward_(backward), t_width_(narrow_width(u.down)),
        packed_(!u.core ? 0 : backward ? packed_size(u.up.rank, t_width_) : packed_size(t_width_, u.up.rank), u.up.count) {
    for (Index b = 0; u.core && b < u.up.count; ++b) {
      const Matrix slice = matrix_of(u.core + b * t_width_ * u.up.rank, t_width_, u.up.rank, u.up.rank);
      pack_right<F32>(Dense{backward ? slice : transposed(slice)}, packed_[b]);
    }
  }

  void apply(const Matrix& source, const Matrix& target) const {
    const Index rank = update_.up.rank;
    for (Index b = 0; b < update_.up.count; ++b)
      if (backward_)
        multiply<F32>(source.rows, t_width_, rank, left_of(source, b * rank), packed_right(packed_[b], rank, t_width_),
                      {floats_of(target), target.row_stride, b > 0});
      else
        multiply<F32>(source.rows, rank, t_width_, left_of(source), packed_right(packed_[b], t_width_, rank),
                      {floats_of(target) + b * rank, target.row_stride});
  }

 private:
  const Update& update_;
  bool backward_;
  Index t_width_;
  Buffer packed_;
};

// Per-thread sums of wide^T narrow: `count` matrices of [height, rank], for `out`.
class OuterSums {
 public:
  OuterSums(float* out, Index count, Index height, Index rank, int threads)
      : out_(out), count_(count), height_(height), rank_(rank), padded_(round_up(rank, kLanes)),
        sums_(out ? count * height * padded_ : 0, threads) {}

  void add(Index thread, Index n, const Matrix& wide, Block block, const Matrix& narrow) const {
    if (!out_) return;
    multiply<F32>(block.width, padded_, wide.rows, {floats_of(wide) + block.column, 1, wide.row_stride},
                  {floats_of(narrow) + n * rank_, narrow.row_stride},
                  {sums_[thread] + (count_ == 1 ? 0 : n) * height_ * padded_, padded_, true});
  }

  void write() const {
    const Index rows = count_ * height_;
    if (out_) copy(matrix_of(sums_.total(), rows, rank_, padded_), matrix_of(out_, rows, rank_, rank_));
  }

 private:
  float* out_;
  Index count_, height_, rank_, padded_;
  ZeroedBuffer sums_;
};

void scale_and_drop(const Update& u, Index row, const Matrix& tile) {
  for (Index i = 0; i < tile.rows; ++i) {
    const Row values = row_of(tile, i), keep = row_of(u.keep, row + i);
    for_vectors(tile.columns, PYFACT_LANES_BODY(j, n) {
      const Vec scaled = values.get(j, n) * u.scale;
      values.set(j, keep ? scaled * keep.get(j, n) : scaled, n);
    });
  }
}

template <class Body>
void for_tiles(Index rows, int threads, Body body) {
  parallel(rows, threads, [&](Index thread, Index begin, Index end) {
    for (Index row = begin; row < end; row += kTileRows) body(thread, row, min(kTileRows, end - row));
  });
}

// Where a tile of the prologue's output is to be had in fp32, for the update to read.
class Activations {
 public:
  Activations(const Prologue& p, const Matrix& z, bool read, int threads)
      : z_(z), ready_(is_f32(z) ? z : is_identity(p) && is_f32(p.x) ? p.x : Matrix{}), staged_(read && !ready_.data),
        tiles_(staged_ ? output_width(p) : 0, threads) {}

  bool must_be_computed() const { return staged_ || z_.data; }
  Matrix tile(Index thread, Index row, Index rows) const { return staged_ ? tiles_.of(thread, rows) : rows_of(ready_, row, rows); }

  Outputs outputs(const Matrix& tile, Index row, Index i) const {
    return {staged_ ? floats_of(tile) + i * tile.row_stride : nullptr, row_of(z_, row + i)};
  }

 private:
  Matrix z_, ready_;
  bool staged_;
  Tiles tiles_;
};

}  // namespace

// z = prologue(x);  t_a = z_a U;  h = scale * dropout(t core)
void input_forward(const Prologue& p, const Update* given, Matrix z, int threads) {
  const Update& u = given ? *given : kNoUpdate;
  threads = threads_for(p.x.rows * p.x.columns, threads);
  const Projection down(u.down);
  const Core core(u, false);
  const Activations activations(p, z, given, threads);
  const NarrowTiles t_tiles(narrow_width(u.down), threads), h_tiles(narrow_width(u.up), threads);

  for_tiles(p.x.rows, threads, [&](Index thread, Index row, Index rows) {
    const Matrix tile = activations.tile(thread, row, rows), h = h_tiles.of(thread, rows);
    for (Index i = 0; i < rows && activations.must_be_computed(); ++i) {
      if (p.gamma.data) measure_row(p, row + i);
      apply_prologue(p, row + i, activations.outputs(tile, row, i));
    }
    if (!given) return;
    const Matrix t = u.core ? t_tiles.of(thread, rows) : h;
    down.apply(tile, t);
    if (u.core) {
      copy(t, rows_of(u.t, row, rows));
      core.apply(t, h);
    }
    scale_and_drop(u, row, h);
    copy(h, rows_of(u.h, row, rows));
  });
}

// scaled = scaling * dy;  g_b = scale * dropout(scaled_b V);  dV = scaled^T h;  dcore_b = t^T g_b;  dt = g core^T
void output_backward(const Scaling& scaling, const Update* given, const OutputBackward& io, int threads) {
  const Update& u = given ? *given : kNoUpdate;
  const Index width = io.dy.columns, t_width = narrow_width(u.down);
  threads = threads_for(io.dy.rows * width, threads);
  const Projection up(u.up);
  const Core core(u, true);
  const OuterSums dup(io.dup, factor_count(u.up), u.up.block, u.up.rank, threads);
  const OuterSums dcore(io.dcore, u.up.count, t_width, u.up.rank, threads);
  const Matrix& result = io.scaled.data ? io.scaled : io.dy;
  const bool staged = given && !is_f32(result);
  const Tiles wide_tiles(staged ? width : 0, threads);
  const NarrowTiles g_tiles(narrow_width(u.up), threads), h_tiles(narrow_width(u.up), threads), t_tiles(t_width, threads);

  for_tiles(io.dy.rows, threads, [&](Index thread, Index row, Index rows) {
    const Matrix wide = staged ? wide_tiles.of(thread, rows) : rows_of(result, row, rows);
    for (Index i = 0; i < rows && (staged || io.scaled.data); ++i) {
      const Row dy = row_of(io.dy, row + i);
      const RowScaling factors(scaling, row + i, 0);
      const Outputs out{staged ? floats_of(wide) + i * wide.row_stride : nullptr, row_of(io.scaled, row + i)};
      for_vectors(width, PYFACT_LANES_BODY(j, n) { out.set(j, factors.apply(dy.get(j, n), j, n), n); });
    }
    if (!given) return;
    const Matrix g = g_tiles.of(thread, rows), h = h_tiles.of(thread, rows), t = t_tiles.of(thread, rows);
    up.apply(wide, g);
    scale_and_drop(u, row, g);
    copy(rows_of(u.h, row, rows), h);
    if (u.core) copy(rows_of(u.t, row, rows), t);
    for (Index b = 0; b < u.up.count; ++b) {
      dup.add(thread, b, wide, u.up.blocks[b], h);
      dcore.add(thread, b, t, {0, t_width}, g);
    }
    if (u.core) core.apply(g, t);
    copy(u.core ? t : g, rows_of(io.dt, row, rows));
  });
  dup.write();
  dcore.write();
}

// dx = addend + prologue'(dz);  dU = z^T dt, with z recomputed
void input_backward(const Prologue& p, const Update* given, const InputBackward& io, int threads) {
  const Side& side = (given ? *given : kNoUpdate).down;
  threads = threads_for(p.x.rows * p.x.columns, threads);
  const OuterSums ddown(io.ddown, factor_count(side), side.block, side.rank, threads);
  const Activations activations(p, {}, io.ddown, threads);
  const NarrowTiles dt_tiles(narrow_width(side), threads);

  for_tiles(p.x.rows, threads, [&](Index thread, Index row, Index rows) {
    const Matrix tile = activations.tile(thread, row, rows), dt = dt_tiles.of(thread, rows);
    for (Index i = 0, at = row; i < rows; ++i, ++at) {
      const Outputs z = activations.outputs(tile, row, i);
      if (io.dx.data)
        prologue_backward(p, at, row_of(io.dz, at), row_of(io.addend, at), row_of(io.dx, at), z);
      else if (activations.must_be_computed())
        apply_prologue(p, at, z);
    }
    if (!io.ddown) return;
    copy(rows_of(io.dt, row, rows), dt);
    for (Index a = 0; a < side.count; ++a) ddown.add(thread, a, tile, side.blocks[a], dt);
  });
  ddown.write();
}

}  // namespace pyfact::PYFACT_LEVEL
