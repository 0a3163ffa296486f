// One thread's part of attention's forward pass.
#pragma once

#include "ops/attention/prefetch.h"
#include "ops/attention/softmax.h"

namespace pyfact::PYFACT_LEVEL::attention {

template <class Dot>
class Forward {
 public:
  Forward(const Tiling& t, const Matrix& out)
      : t_(t),
        out_(out),
        keys_(t),
        values_(t),
        queries_(t),
        ahead_(t),
        scores_(kScores<Dot>),
        masks_(t.a.mask.data || t.a.keep.data ? kScores<Dot> : 0),
        sums_(t.width * kQueries) {}

  void take(const Share share) {
    Tile next = t_.tile(share.begin);
    for (Index index = share.begin; index < share.end; ++index) {
      const Index group = index / t_.tiles_per_group;
      if (index == share.begin || index % t_.tiles_per_group == 0) {
        keys_.pack(t_.of_group(t_.a.k, group));
        values_.pack(t_.of_group(t_.a.v, group));
      }
      const Tile tile = next;
      next = t_.tile(min(index + 1, share.end - 1));
      ahead_.clear();
      ahead_.add_queries(out_, tile);
      ahead_.add_queries(t_.a.q, next);
      if ((group + 1) * t_.tiles_per_group < share.end) {
        ahead_.add_keys(t_.a.k, group + 1, tile);
        ahead_.add_keys(t_.a.v, group + 1, tile);
      }
      take_tile(tile);
    }
  }

 private:
  // O^T = V^T P^T
  void take_tile(const Tile& tile) {
    queries_.gather(t_.a.q, tile);
    const Right queries = queries_.by_column();
    const Blocks<Dot> blocks(tile);
    Softmax<Dot> softmax(t_, tile, masks_[0]);
    Target sums{.data = sums_[0], .stride = kQueries};
    for (Index i = 0; i < blocks.count(); ++i) {
      const Range block = blocks[i];
      if (!softmax.score(block, keys_.of(block), queries, scores_[0])) continue;
      weigh(tile, block, softmax);
      if (sums.add) fade(tile, softmax);
      sum_over_keys<Dot>(t_, tile, block, values_.of(block), scores_[0], sums);
      sums.add = true;
    }
    if (!sums.add) clear(matrix_of(sums.data, t_.width, kQueries, kQueries));
    float factors[kQueries];
    for (Index query = 0; query < tile.padded; query += kLanes)
      store(factors + query, softmax.normalizer(query, softmax.top(query)) * t_.a.keep_scale);
    scatter(t_, tile, sums.data, factors, out_);
  }

  // The weights, less those dropped, take the scores' place.
  void weigh(const Tile& tile, Range block, Softmax<Dot>& softmax) {
    float* scores = scores_[0];
    float* keep = t_.a.keep.data ? masks_[0] : nullptr;
    if (keep) read_keep(t_, tile, block, keep);
    for (Index query = 0; query < tile.padded; query += kLanes) {
      ahead_.fetch_some();
      softmax.weigh(block, query, scores, [=](Index key, Vec first, Vec second) __attribute__((always_inline)) {
        if (keep) {
          first *= load(keep + key * kQueries + query);
          second *= load(keep + (key + 1) * kQueries + query);
        }
        store_key_pair<Dot>(scores, key, query, first, second);
      });
    }
  }

  void fade(const Tile& tile, const Softmax<Dot>& softmax) const {
    const Index size = t_.width * kQueries;
    float* sums = sums_[0];
    for (Index query = 0; query < tile.padded; query += kLanes) {
      const Vec fading = softmax.fading(query);
      for (Index at = query; at < size; at += kQueries) store(sums + at, load(sums + at) * fading);
    }
  }

  const Tiling& t_;
  const Matrix out_;
  const ByKey<Dot> keys_;
  const ByColumn<Dot> values_;
  QueryRows<Dot> queries_;
  Prefetcher ahead_;
  const Buffer scores_, masks_, sums_;
};

}  // namespace pyfact::PYFACT_LEVEL::attention
