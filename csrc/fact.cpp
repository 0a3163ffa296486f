// Everything in a FacT layer but the frozen GEMM, in one pass per direction over row tiles that stay in cache.
#include "prologue.h"
#include "tile.h"

namespace pyfact::PYFACT_LEVEL {
namespace {

constexpr Index kTileRows = 24;

Index narrow_width(const Side& side) { return side.blocks * side.rank; }
Index factor_count(const Side& side) { return side.per_block ? side.blocks : 1; }
Index block_width(const Fact& f, const Side& side, Index b) { return min(f.block, side.width - b * f.block); }

// [block, rank], to project onto the rank.
Packed pack(const Fact& f, const Side& s) {
  return {factor_count(s), f.block, s.rank,
          [&](Index n, Index k, Index j) { return s.factor[(n * f.block + k) * s.rank + j]; }};
}

// [rank, block], to expand from it.
Packed pack_transposed(const Fact& f, const Side& s) {
  return {factor_count(s), s.rank, f.block,
          [&](Index n, Index k, Index j) { return s.factor[(n * f.block + j) * s.rank + k]; }};
}

// Where the core keeps the link from column p of t to column q of h.
Index core_offset(const Fact& f, Index p, Index q) {
  return (q / f.out.rank * narrow_width(f.in) + p) * f.out.rank + q % f.out.rank;
}

void scale_and_drop(const Fact& f, Index row, Index rows, const float* source, float* target) {
  Index count = rows * narrow_width(f.out);
  const float scale = f.scale;
  if (f.keep) {
    const std::uint8_t* keep = f.keep + row * narrow_width(f.out);
    for (Index i = 0; i < count; ++i) target[i] = source[i] * (keep[i] * scale);
  } else {
    for (Index i = 0; i < count; ++i) target[i] = source[i] * scale;
  }
}

// Block b of the output, which is one array or one array per block.
struct Place {
  Index part, column, stride;
};

Place locate(const Fact& f, Index b) { return f.parts == 1 ? Place{0, b * f.block, f.out.width} : Place{b, 0, f.block}; }

// Per-thread sums of wide^T narrow: `count` matrices of [height, rank].
class OuterSums {
 public:
  OuterSums(bool wanted, Index count, Index height, Index rank, int threads)
      : count_(count), height_(height), padded_(round_up(rank, kLanes)), rank_(rank),
        sums_(wanted ? count * height * padded_ : 0, threads), staged_(kTileRows * padded_, threads) {}

  void add(Index thread, Index n, Index rows, Index height, const float* wide, Index wide_stride, const float* narrow,
           Index narrow_stride) const {
    float* staged = staged_[thread];
    for (Index i = 0; i < rows; ++i) std::memcpy(staged + i * padded_, narrow + i * narrow_stride, rank_ * sizeof(float));
    float* sums = sums_[thread] + (count_ == 1 ? 0 : n) * height_ * padded_;
    add_outer(rows, height, wide, wide_stride, staged, padded_, sums);
  }

  void write(float* out) const {
    const float* total = sums_.total();
    for (Index i = 0; i < count_ * height_; ++i) std::memcpy(out + i * rank_, total + i * padded_, rank_ * sizeof(float));
  }

 private:
  Index count_, height_, padded_, rank_;
  Buffer sums_, staged_;
};

}  // namespace

// Leaves bias + residual + h V^T in y, for the GEMM to accumulate z W^T onto.
void fact_forward(const Fact& f, const FactForward& io, int threads) {
  const Index width = f.in.width, t_width = narrow_width(f.in), h_width = narrow_width(f.out);
  const Packed down = pack(f, f.in), up = pack_transposed(f, f.out);
  const Packed core(f.core ? 1 : 0, t_width, h_width,
                    [&](Index, Index p, Index q) { return f.core[core_offset(f, p, q)]; });

  parallel(f.rows, threads_for(f.rows * (width + f.out.width), threads), [&](Index, Index begin, Index end) {
    for (Index row = begin; row < end; row += kTileRows) {
      const Index rows = min(kTileRows, end - row);
      for (Index i = row; i < row + rows; ++i) {
        if (f.prologue == Prologue::gelu) apply_gelu(f.x + i * width, width, io.z + i * width);
        if (f.prologue == Prologue::layer_norm) {
          row_statistics(f.x + i * width, width, io.eps, f.stats + 2 * i);
          normalize(f.x + i * width, width, f.stats + 2 * i, f.gamma, f.beta, io.z + i * width);
        }
      }
      const float* z = (f.prologue == Prologue::none ? f.x : io.z) + row * width;
      float* h = f.h + row * h_width;
      float* t = f.core ? f.t + row * t_width : h;

      // t_a = z_a U;  h = scale * dropout(t core)
      for (Index a = 0; a < f.in.blocks; ++a)
        multiply(rows, f.in.rank, block_width(f, f.in, a), {z + a * f.block, width, 1}, down[a],
                 {t + a * f.in.rank, t_width});
      if (f.core) multiply(rows, h_width, t_width, {t, t_width, 1}, core[0], {h, h_width});
      scale_and_drop(f, row, rows, h, h);

      // y_b = bias_b + residual_b + h_b V^T
      for (Index b = 0; b < f.out.blocks; ++b) {
        const Place p = locate(f, b);
        const Index at = row * p.stride + p.column;
        const float* bias = io.bias[p.part] ? io.bias[p.part] + p.column : nullptr;
        multiply(rows, block_width(f, f.out, b), f.out.rank, {h + b * f.out.rank, h_width, 1}, up[b],
                 {io.y[p.part] + at, p.stride, io.residual ? io.residual + at : nullptr, bias});
      }
    }
  });
}

void fact_backward(const Fact& f, const FactBackward& io, int threads) {
  const Index width = f.in.width, t_width = narrow_width(f.in), h_width = narrow_width(f.out);
  threads = threads_for(f.rows * (width + f.out.width), threads);
  const Packed up = pack(f, f.out), down = pack_transposed(f, f.in);
  const Packed core(f.core ? 1 : 0, h_width, t_width,
                    [&](Index, Index q, Index p) { return f.core[core_offset(f, p, q)]; });
  const OuterSums dup(io.dup, factor_count(f.out), f.block, f.out.rank, threads);
  const OuterSums ddown(io.ddown, factor_count(f.in), f.block, f.in.rank, threads);
  const OuterSums dcore(io.dcore, f.out.blocks, t_width, f.out.rank, threads);
  const Buffer g_tiles(kTileRows * h_width, threads), dt_tiles(kTileRows * t_width, threads);
  const Buffer z_tiles(f.prologue == Prologue::none ? 0 : kTileRows * f.block, threads);

  parallel(f.rows, threads, [&](Index thread, Index begin, Index end) {
    float* g = g_tiles[thread];
    float* dt = f.core ? dt_tiles[thread] : g;
    for (Index row = begin; row < end; row += kTileRows) {
      const Index rows = min(kTileRows, end - row);

      // g_b = scale * dropout(dy_b V);  dV += dy_b^T h_b
      for (Index b = 0; b < f.out.blocks; ++b) {
        const Place p = locate(f, b);
        const float* dy = io.dy[p.part] + row * p.stride + p.column;
        const Index columns = block_width(f, f.out, b), slot = b * f.out.rank;
        multiply(rows, f.out.rank, columns, {dy, p.stride, 1}, up[b], {g + slot, h_width});
        if (io.dup) dup.add(thread, b, rows, columns, dy, p.stride, f.h + row * h_width + slot, h_width);
      }
      scale_and_drop(f, row, rows, g, g);

      // dcore_b += t^T g_b;  dt = g core^T
      for (Index b = 0; io.dcore && b < f.out.blocks; ++b)
        dcore.add(thread, b, rows, t_width, f.t + row * t_width, t_width, g + b * f.out.rank, h_width);
      if (f.core) multiply(rows, t_width, h_width, {g, h_width, 1}, core[0], {dt, t_width});

      // dz_a += dt_a U^T;  dU += z_a^T dt_a, with z recomputed
      for (Index a = 0; a < f.in.blocks; ++a) {
        const Index columns = block_width(f, f.in, a), column = a * f.block;
        const float *x = f.x + row * width + column, *dt_a = dt + a * f.in.rank;
        float* dx = io.dx ? io.dx + row * width + column : nullptr;
        if (dx) multiply(rows, columns, f.in.rank, {dt_a, t_width, 1}, down[a], {dx, width, dx});
        float* z = z_tiles[thread];
        for (Index i = 0; i < rows; ++i) {
          if (f.prologue == Prologue::gelu)
            gelu_backward(x + i * width, columns, z + i * f.block, dx ? dx + i * width : nullptr);
          if (f.prologue == Prologue::layer_norm && io.ddown)
            normalize(x + i * width, columns, f.stats + 2 * (row + i), f.gamma + column, f.beta + column,
                      z + i * f.block);
        }
        const bool plain = f.prologue == Prologue::none;
        if (io.ddown) ddown.add(thread, a, rows, columns, plain ? x : z, plain ? width : f.block, dt_a, t_width);
      }
      for (Index i = row; f.prologue == Prologue::layer_norm && io.dx && i < row + rows; ++i)
        normalize_backward(f.x + i * width, width, f.stats + 2 * i, f.gamma, io.dx + i * width);
    }
  });

  if (io.dup) dup.write(io.dup);
  if (io.ddown) ddown.write(io.ddown);
  if (io.dcore) dcore.write(io.dcore);
}

}  // namespace pyfact::PYFACT_LEVEL
