// The records that several ops take, read from Python's tuples and checked.
#pragma once

#include "bind/arguments.h"
#include "bind/pages.h"
#include "gemm/gemm.h"
#include "ops/gathered.h"
#include "ops/linear.h"

namespace pyfact::bind {

using IndexPairs = std::vector<std::pair<Index, Index>>;
using PrologueArguments = std::tuple<Described, Described, Described, float, Described, int, bool, bool>;
using ScalingArguments = std::tuple<float, Described, Described, Described>;
using SideArguments = std::tuple<Described, Index, IndexPairs>;
using RoundingArguments = std::tuple<Index, Index, Described, Described, Described>;
using GemmInputArguments = std::tuple<int, Described, std::optional<RoundingArguments>>;
using GatheredArguments = std::tuple<std::uintptr_t, Index, Index, Index, IndexPairs, Described>;

inline Prologue read_prologue(const PrologueArguments& given) {
  const auto& [input, gamma, beta, eps, stats, activation, gated, rms] = given;
  const Matrix x = required(input, kAny, kAny, "x");
  require(activation >= 0 && activation <= int(Activation::silu) && !(gamma && activation), "activation");
  require(!gated || (activation && x.columns % 2 == 0), "gate");
  require(!gamma || stats, "stats");
  return {
      .x = x,
      .gamma = optional(gamma, 1, x.columns, "norm weight"),
      .beta = optional(beta, 1, x.columns, "norm bias"),
      .eps = eps,
      .stats = gamma ? floats(stats, 2 * x.rows, "stats") : nullptr,
      .activation = Activation(activation),
      .gated = gated,
      .rms = rms,
  };
}

inline Index z_width(const Prologue& p) { return p.gated ? p.x.columns / 2 : p.x.columns; }

inline Rounding read_rounding(const RoundingArguments& given, Index rows, Index columns) {
  const auto& [column, width, gain, values, scales] = given;
  require(column >= 0 && width > 0 && column + width <= columns && scales, "rounding");
  return {
      .column = column,
      .width = width,
      .gain = floats(gain, padded(width), "rounding's gain"),
      .values = in_huge_pages(rounded_rows(values, rows, padded(width), "rounded values")),
      .scales = floats(scales, rows, "row scales"),
  };
}

inline GemmInput read_gemm_input(const GemmInputArguments& given, const Prologue& p) {
  const auto& [type, z, rounding] = given;
  require(type >= 0 && is_float(Type(type)), "z");
  GemmInput out{.type = Type(type), .z = in_huge_pages(optional(z, p.x.rows, z_width(p), "z"))};
  require(!z || out.z.type == out.type, "z");
  if (rounding) out.rounding = read_rounding(*rounding, p.x.rows, z_width(p));
  return out;
}

// For a product of rounded rows with these values, which are padded, and of whose columns `width` count.
inline Weight rotated_weight(Matrix values, Index width, const Described& scales) {
  require(width > 0 && values.columns == padded(width), "right operand");
  const float* padded_scales = floats(scales, values.columns, "column scales");
  values.columns = width;
  return {.values = values, .codec = Codec::rotated, .scales = padded_scales};
}

inline Scaling read_scaling(const std::optional<ScalingArguments>& given, Index rows, Index columns) {
  if (!given) return {};
  const auto& [factor, gain, keep, sample_gain] = *given;
  const Index samples = optional(sample_gain, kAny, 1, "sample gain").rows;
  require(!sample_gain || !rows || (samples > 0 && rows % samples == 0), "sample gain");
  return {
      .factor = factor,
      .gain = optional(gain, 1, columns, "gain"),
      .keep = flags(keep, rows, columns, "keep"),
      .sample_gain = floats(sample_gain, samples, "sample gain"),
      .rows_per_sample = samples ? rows / samples : 1,
  };
}

// Owns the blocks that its `Side` points to. Each band of columns is cut into blocks; its last may be partial.
struct OwnedSide {
  std::vector<Block> blocks;
  Side side;

  OwnedSide(const SideArguments& given, Index width) {
    const auto& [factor, block, bands] = given;
    require(block > 0, "block");
    for (const auto& [start, size] : bands) {
      require(start >= 0 && size > 0 && (width == kAny || start + size <= width), "band");
      for (Index at = 0; at < size; at += block)
        blocks.push_back({.column = start + at, .width = std::min(block, size - at)});
    }
    const Matrix shape = required(factor, kAny, kAny, "factor");
    const Index count = blocks.size();
    require(count > 0 && shape.columns > 0 && (shape.rows == block || shape.rows == count * block), "factor");
    side = {
        .factor = floats(factor, shape.rows * shape.columns, "factor"),
        .per_block = shape.rows != block,
        .block = block,
        .rank = shape.columns,
        .blocks = blocks.data(),
        .count = count,
    };
  }
  OwnedSide(const OwnedSide&) = delete;

  Index narrow_width() const { return side.count * side.rank; }
  Index factor_size() const { return (side.per_block ? side.count : 1) * side.block * side.rank; }
};

// narrow_b factor_b^T for each block of the output.
inline void append_low_rank(std::vector<Term>& terms, const Matrix& narrow, const Side& side, DotKind dot) {
  if (!narrow.data) return;
  for (Index b = 0; b < side.count; ++b) {
    Matrix slice = narrow;
    slice.data += b * side.rank * size_of(narrow.type);
    slice.columns = side.rank;
    const float* factor = side.factor + (side.per_block ? b * side.block * side.rank : 0);
    const Matrix weight = transposed(matrix_of(factor, side.blocks[b].width, side.rank, side.rank));
    terms.push_back({.a = slice, .b = {weight}, .column = side.blocks[b].column, .dot = dot});
  }
}

// Owns the sites that its `Gathered` points to. The caller keeps the directory and its banks alive.
struct OwnedGathered {
  std::vector<Site> sites;
  Gathered gathered;

  OwnedGathered(const GatheredArguments& given, Index rows, Index in_width, Index out_width) {
    const auto& [directory, run_count, rows_per_share, site_limit, listed, narrow] = given;
    const Run* runs = reinterpret_cast<const Run*>(directory);
    require(run_count > 0 && runs[run_count - 1].end * rows_per_share == rows && !listed.empty(), "runs");
    const Matrix t = required(narrow, rows, kAny, "t");
    const Index depth = t.columns / listed.size();
    require(out_width == kAny || t.type == Type::f32, "t");
    for (const auto& [number, column] : listed) {
      require(number >= 0 && number < site_limit && column >= 0, "site");
      sites.push_back({.number = number, .column = column});
      for (const Run* run = runs; run < runs + run_count; ++run) {
        for (const DownRecord& down : run->downs(number)) {
          require(down.slot + down.rank <= depth, "down record");
          require(in_width == kAny || down.start + down.span <= in_width, "down record");
        }
        for (const UpRecord& up : run->ups(number)) {
          require(up.slot + up.depth <= depth, "up record");
          require(out_width == kAny || column + up.column + up.width <= out_width, "up record");
        }
      }
    }
    gathered = {
        .runs = runs,
        .run_count = run_count,
        .rows_per_share = rows_per_share,
        .sites = sites.data(),
        .site_count = Index(sites.size()),
        .depth = depth,
        .t = t,
    };
  }
  OwnedGathered(const OwnedGathered&) = delete;
};

}  // namespace pyfact::bind
