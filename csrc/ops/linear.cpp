// What a linear does to whole rows on either side of its GEMM, over row tiles that stay in cache: the prologue, the
// rounding to int8, and the steps of the update that lead into rank space. The GEMM takes the steps that lead out of it.
#include "ops/linear.h"

#include "ops/rank_space.h"

namespace pyfact::PYFACT_LEVEL {
namespace {

constexpr Update kNoUpdate{};

void scale_and_drop(const Update& u, Index row, const Matrix& tile) {
  for (Index i = 0; i < tile.rows; ++i) {
    const Row values = row_of(tile, i);
    const Row keep = row_of(u.keep, row + i);
    for_vectors(tile.columns, PYFACT_LANES_BODY(j, n) {
      const Vec scaled = values.get(j, n) * u.scale;
      values.set(j, keep ? scaled * keep.get(j, n) : scaled, n);
    });
  }
}

// z = prologue(x);  t_a = z_a U;  h = scale * dropout(t core)
template <class Dot>
void take_input_forward(const Prologue& p, const Update& u, const GemmInput& out, int threads) {
  const Projection<Dot> down(u.down, threads);
  const Core core(u, false);
  const Activations activations(p, out, threads);
  const Tiles t_tiles(narrow_width(u.down), threads);
  const Tiles h_tiles(narrow_width(u.up), threads);

  for_tiles(p.x.rows, threads, [&](Index thread, Index row, Index rows) {
    const Matrix z = activations.compute(thread, row, rows);
    if (!u.down.count) return;
    const Matrix h = h_tiles.of(thread, rows);
    const Matrix t = u.core ? t_tiles.of(thread, rows) : h;
    down.apply(thread, z, t);
    if (u.core) {
      copy(t, rows_of(u.t, row, rows));
      core.apply(t, h);
    }
    scale_and_drop(u, row, h);
    copy(h, rows_of(u.h, row, rows));
  });
}

void scale_row(const Scaling& scaling, const OutputBackward& io, Index row) {
  const Row dy = row_of(io.dy, row);
  const Row scaled = row_of(io.scaled, row);
  const RowScaling factors(scaling, row, 0);
  for_vectors(io.dy.columns, PYFACT_LANES_BODY(i, n) { scaled.set(i, factors.apply(dy.get(i, n), i, n), n); });
}

// scaled = scaling * dy;  g_b = scale * dropout(scaled_b V);  dV = scaled^T h;  dcore_b = t^T g_b;  dt = g core^T
template <class Dot>
void take_output_backward(const Scaling& scaling, const Update& u, const OutputBackward& io, int threads) {
  const Index t_width = narrow_width(u.down);
  const Projection<Dot> up(u.up, threads);
  const Core core(u, true);
  const OuterSums<Dot> dup(io.dup, factor_count(u.up), u.up.block, u.up.rank, threads);
  const OuterSums<Dot> dcore(io.dcore, u.up.count, t_width, u.up.rank, threads);
  const Matrix& scaled = io.scaled.data ? io.scaled : io.dy;
  const Buffer rotated(io.rounding_count ? round_up(io.dy.columns, kRotation) : 0, threads);
  const Tiles g_tiles(narrow_width(u.up), threads);
  const Tiles dt_tiles(t_width, threads);

  for_tiles(io.dy.rows, threads, [&](Index thread, Index row, Index rows) {
    for (Index at = row; at < row + rows; ++at) {
      if (io.scaled.data) scale_row(scaling, io, at);
      for (Index i = 0; i < io.rounding_count; ++i) round_row(io.roundings[i], at, row_of(scaled, at), rotated[thread]);
    }
    if (!u.up.count) return;
    const Matrix wide = rows_of(scaled, row, rows);
    const Matrix g = g_tiles.of(thread, rows);
    up.apply(thread, wide, g);
    scale_and_drop(u, row, g);
    for (Index b = 0; b < u.up.count; ++b) {
      dup.add(thread, b, columns_of(wide, u.up.blocks[b]), rows_of(u.h, row, rows));
      dcore.add(thread, b, rows_of(u.t, row, rows), g);
    }
    const Matrix dt = u.core ? dt_tiles.of(thread, rows) : g;
    if (u.core) core.apply(g, dt);
    copy(dt, rows_of(io.dt, row, rows));
  });
  dup.write();
  dcore.write();
}

// dx = addend + prologue'(dz);  dU = z^T dt, with z recomputed
template <class Dot>
void take_input_backward(const Prologue& p, const Update& u, const InputBackward& io, int threads) {
  const Side& side = u.down;
  const OuterSums<Dot> ddown(io.ddown, factor_count(side), side.block, side.rank, threads);
  const Activations activations(p, {.type = io.dt.type}, threads);
  const bool recomputes = io.ddown && !activations.is_x();

  for_tiles(p.x.rows, threads, [&](Index thread, Index row, Index rows) {
    const Matrix z = activations.tile(thread, row, rows);
    for (Index at = row; at < row + rows; ++at) {
      const Row z_row = recomputes ? row_of(z, at - row) : Row{};
      if (io.dx.data)
        prologue_backward(p, at, row_of(io.dz, at), row_of(io.addend, at), row_of(io.dx, at), z_row);
      else if (recomputes)
        apply_prologue(p, at, z_row);
    }
    for (Index a = 0; io.ddown && a < side.count; ++a)
      ddown.add(thread, a, columns_of(z, side.blocks[a]), rows_of(io.dt, row, rows));
  });
  ddown.write();
}

// The rank space has the step's dtype.
bool is_bf16(const Update& u) { return u.h.type == Type::bf16; }

}  // namespace

void input_forward(const Prologue& p, const Update* given, const GemmInput& out, int threads) {
  const Update& u = given ? *given : kNoUpdate;
  const auto pass = is_bf16(u) ? take_input_forward<Bf16> : take_input_forward<F32>;
  pass(p, u, out, threads_for(p.x.rows * p.x.columns, threads));
}

void output_backward(const Scaling& scaling, const Update* given, const OutputBackward& io, int threads) {
  const Update& u = given ? *given : kNoUpdate;
  const auto pass = is_bf16(u) ? take_output_backward<Bf16> : take_output_backward<F32>;
  pass(scaling, u, io, threads_for(io.dy.rows * io.dy.columns, threads));
}

void input_backward(const Prologue& p, const Update* given, const InputBackward& io, int threads) {
  const Update& u = given ? *given : kNoUpdate;
  const auto pass = is_bf16(u) ? take_input_backward<Bf16> : take_input_backward<F32>;
  pass(p, u, io, threads_for(p.x.rows * p.x.columns, threads));
}

}  // namespace pyfact::PYFACT_LEVEL
