// How attention is cut up: which keys each query sees, tiles of queries, and each thread's share of the tiles.
// The heads that share k and v are one group. Its queries are numbered token by token, with a token's heads in a row,
// so a tile spans few tokens and loses little to a causal mask.
#pragma once

#include <vector>

#include "matrix.h"
#include "ops/attention.h"
#include "parallel.h"

namespace pyfact::PYFACT_LEVEL::attention {

constexpr Index kQueries = 64;  // in a tile

PYFACT_INLINE Ints splat_index(Index index) { return Ints{} + std::int32_t(index); }

// A mask's entries as numbers to add.
PYFACT_INLINE Vec bias_of(Row mask, Index key, Index count) {
  const Vec entries = mask.get(key, count);
  return mask.type == Type::flag ? (entries > 0.f ? Vec{} : splat(-kInfinity)) : entries;
}

// Beside a score of `top`, a bias this low hides its key. A float's lowest value does so, unless all keys have it.
PYFACT_INLINE Vec hiding_bias(Vec top) { return top > -1e30f ? splat(-1e38f) : splat(-kInfinity); }

// The run of keys outside which a query sees none.
struct Sight {
  std::int32_t begin, end;
  bool masked;  // whether the mask changes a score inside it
};

inline Sight narrowed(const Sight sight, const Row mask) {
  const Index count = sight.end - sight.begin;
  Vec top = splat(-kInfinity);
  for_vectors(count, PYFACT_LANES_BODY(i, n) {
    top = larger(first_lanes(bias_of(mask, sight.begin + i, n), n, -kInfinity), top);
  });
  const Vec hiding = hiding_bias(splat(largest(top)));
  Ints begins = splat_index(sight.end), ends = {}, zeros = {};
  for_vectors(count, PYFACT_LANES_BODY(i, n) {
    const Vec bias = first_lanes(bias_of(mask, sight.begin + i, n), n, -kInfinity);
    const Ints keys = lane_numbers() + splat_index(sight.begin + i);
    const Ints seen_from = bias <= hiding ? begins : keys;
    begins = seen_from < begins ? seen_from : begins;
    ends = bias <= hiding ? ends : keys + 1;
    zeros = bias == 0.f ? zeros + 1 : zeros;
  });
  Sight seen{.begin = sight.end, .end = 0};
  Index unchanged = 0;
  for (Index lane = 0; lane < kLanes; ++lane) {
    seen.begin = min(seen.begin, begins[lane]);
    seen.end = max(seen.end, ends[lane]);
    unchanged += zeros[lane];
  }
  seen.masked = unchanged < seen.end - seen.begin;
  return seen;
}

// Some queries of one group.
struct Tile {
  Index sample;
  Index first;
  Index count;
  Index padded;  // to whole vectors
  Range keys;    // those that any of them sees
  Range common;  // those that lie in the sight of all
  bool masked;
  std::int32_t tokens[kQueries], heads[kQueries];
  std::int32_t begins[kQueries], ends[kQueries];
};

// A thread's run of the tiles of all groups.
struct Share {
  Index begin, end;
};

class Tiling {
 public:
  const Attention& a;
  const Index keys;   // of a sample
  const Index width;  // of a head
  const Index tiles_per_group;

  Tiling(const Attention& attention, int threads)
      : a(attention),
        keys(a.k.rows / a.batch),
        width(a.q.columns / a.heads),
        tiles_per_group(ceil_div(a.queries * (a.heads / a.key_heads), kQueries)),
        group_size_(a.heads / a.key_heads),
        sight_heads_(a.mask.data && a.mask_head_stride ? a.heads : 1),
        sights_(a.batch * sight_heads_ * a.queries) {
    const int readers = threads_for(a.mask.data ? sights_.size() * keys : 0, threads);
    parallel(sights_.size(), readers, [&](Index, Index begin, Index end) { find_sights(begin, end); });
    share_out(threads);
  }

  const std::vector<Share>& shares() const { return shares_; }

  Tile tile(Index index) const {
    const Index group = index / tiles_per_group;
    const Index first = index % tiles_per_group * kQueries;
    const Index first_head = group % a.key_heads * group_size_;
    const Index count = min(kQueries, a.queries * group_size_ - first);
    Tile tile{
        .sample = group / a.key_heads,
        .first = first,
        .count = count,
        .padded = round_up(count, kLanes),
        .keys = {keys, 0},
        .common = {0, keys},
    };
    Index token = first / group_size_;
    Index member = first % group_size_;
    for (Index i = 0; i < count; ++i) {
      const Index head = first_head + member;
      const Sight sight = sights_[(tile.sample * sight_heads_ + (sight_heads_ > 1 ? head : 0)) * a.queries + token];
      tile.tokens[i] = token;
      tile.heads[i] = head;
      tile.begins[i] = sight.begin;
      tile.ends[i] = sight.end;
      tile.masked |= sight.masked;
      tile.common = {max(tile.common.begin, sight.begin), min(tile.common.end, sight.end)};
      if (sight.begin < sight.end) tile.keys = {min(tile.keys.begin, sight.begin), max(tile.keys.end, sight.end)};
      if (++member == group_size_) {
        member = 0;
        ++token;
      }
    }
    if (tile.keys.size() < 0) tile.keys = {0, 0};
    return tile;
  }

  // Of an array laid out as q is.
  Row query_row(const Matrix& m, const Tile& tile, Index i) const {
    return row_of(m, tile.sample * (m.rows / a.batch) + tile.tokens[i], tile.heads[i] * width);
  }

  // Of an array laid out as k is.
  Matrix of_group(const Matrix& m, Index group) const {
    return part_of(m, group / a.key_heads * keys, keys, group % a.key_heads * width, width);
  }

  Row mask_row(Index sample, Index head, Index token) const {
    return row_of(a.mask, token).from(sample * a.mask_batch_stride + head * a.mask_head_stride);
  }

  Row keep_row(Index sample, Index head, Index token) const {
    return row_of(a.keep, (sample * a.heads + head) * a.queries + token);
  }

 private:
  void find_sights(Index begin, Index end) {
    for (Index index = begin; index < end; ++index) {
      const Index token = index % a.queries;
      const Index head = index / a.queries % sight_heads_;
      const Index sample = index / a.queries / sight_heads_;
      Sight sight{.begin = 0, .end = std::int32_t(a.causal ? min(keys, token + 1) : keys)};
      if (a.ranges) {
        const std::int32_t* range = a.ranges + sample * a.ranges_batch_stride + 2 * token;
        sight.begin = max(range[0], 0);
        sight.end = min(range[1], sight.end);
      }
      const bool has_keys = sight.begin < sight.end;
      sights_[index] = a.mask.data && has_keys ? narrowed(sight, mask_row(sample, head, token)) : sight;
    }
  }

  // Runs of about equal cost, none of them empty. A sample's first group stands for its others.
  void share_out(int threads) {
    struct Cost {
      Index scores;
    };
    constexpr Index kOverheadInKeys = 24;
    const Index tiles_per_sample = a.key_heads * tiles_per_group;
    std::vector<Cost> costs(a.batch * tiles_per_group);
    Index total = 0;
    for (Index i = 0; i < Index(costs.size()); ++i) {
      const Tile first = tile(i / tiles_per_group * tiles_per_sample + i % tiles_per_group);
      costs[i].scores = first.padded * (first.keys.size() + kOverheadInKeys);
      total += a.key_heads * costs[i].scores;
    }
    threads = threads_for(total * width / kLanes, threads);
    Index index = 0, spent = 0, last_thread = -1;
    for (Index group = 0; group < a.batch * a.key_heads; ++group)
      for (Index i = 0; i < tiles_per_group; ++i) {
        const Index cost = costs[group / a.key_heads * tiles_per_group + i].scores;
        const Index thread = (spent + cost / 2) * threads / total;
        if (thread != last_thread) shares_.push_back({.begin = index});
        shares_.back().end = ++index;
        spent += cost;
        last_thread = thread;
      }
  }

  const Index group_size_;
  const Index sight_heads_;
  std::vector<Sight> sights_;  // [batch, sight_heads_, queries]
  std::vector<Share> shares_;
};

}  // namespace pyfact::PYFACT_LEVEL::attention
