// One thread's part of attention's backward pass. It recomputes the softmax, so the forward pass leaves nothing for it.
// With dP = keep * (dO V^T), the scores' gradient is dS = slope * P * (dP - sum(P dP)). A first pass over a tile's
// blocks finds that sum, and a second multiplies. The scales are applied as the gradients are written.
#pragma once

#include "ops/attention/prefetch.h"
#include "ops/attention/softmax.h"

namespace pyfact::PYFACT_LEVEL::attention {

// A group's dK and dV, in fp32.
class KeySums {
 public:
  explicit KeySums(const Tiling& t) : t_(t), stride_(round_up(t.width, kLanes)), sums_(size(), 2) {}

  Target dk(Range block) const { return {sums_[0] + block.begin * stride_, stride_, true}; }
  Target dv(Range block) const { return {sums_[1] + block.begin * stride_, stride_, true}; }

  void clear() const { PYFACT_EACH(i, 2) std::memset(sums_[i], 0, size() * sizeof(float)); }

  void add(const KeySums& other, Range keys) const {
    for (Index at = keys.begin * stride_; at < keys.end * stride_; at += kLanes)
      PYFACT_EACH(i, 2) store(sums_[i] + at, load(sums_[i] + at) + load(other.sums_[i] + at));
  }

  void write(const AttentionBackward& io, Index group, Range keys) const {
    write(dk(keys), t_.of_group(io.dk, group), keys, t_.a.scale * t_.a.keep_scale);
    write(dv(keys), t_.of_group(io.dv, group), keys, t_.a.keep_scale);
  }

 private:
  Index size() const { return in_pairs(t_.keys) * stride_; }

  void write(Target sums, const Matrix& gradient, Range keys, float scale) const {
    const Matrix rows = part_of(gradient, keys.begin, keys.size(), 0, t_.width);
    copy(matrix_of(sums.data, keys.size(), t_.width, stride_), rows, scale);
  }

  const Tiling& t_;
  Index stride_;
  Buffer sums_;
};

template <class Dot>
class Backward {
 public:
  // A group may be shared with other threads. The sums of one that an earlier thread began are left in `joined`,
  // and those of one that this thread began and did not finish in `begun`.
  const KeySums joined, begun;

  Backward(const Tiling& t, const AttentionBackward& io)
      : joined(t),
        begun(t),
        t_(t),
        io_(io),
        keys_(t),
        values_(t),
        key_columns_(t),
        queries_(t),
        douts_(t),
        ahead_(t),
        weights_(strip_size()),
        dshares_(strip_size()),
        kept_(t.a.keep.data ? strip_size() : 0),
        sloped_(t.a.cap ? strip_size() : 0),
        bias_(t.a.mask.data ? kScores<Dot> : 0),
        operands_(words_in<Dot>(kScores<Dot>), 3),
        dq_(t.width * kQueries),
        visits_(ceil_div(t.keys, kKeys<Dot>)) {}

  void take(const Share share) {
    Tile next = t_.tile(share.begin);
    for (Index index = share.begin; index < share.end;) {
      const Index group = index / t_.tiles_per_group;
      const Index group_end = (group + 1) * t_.tiles_per_group;
      const bool begins = index % t_.tiles_per_group == 0;
      const KeySums& sums = begins ? begun : joined;
      keys_.pack(t_.of_group(t_.a.k, group));
      key_columns_.pack(t_.of_group(t_.a.k, group));
      values_.pack(t_.of_group(t_.a.v, group));
      sums.clear();
      for (; index < min(group_end, share.end); ++index) {
        const Tile tile = next;
        next = t_.tile(min(index + 1, share.end - 1));
        look_ahead(group, tile, next, group_end < share.end);
        take_tile(tile, sums);
      }
      if (begins && index == group_end) sums.write(io_, group, {0, t_.keys});
    }
  }

 private:
  // What the first pass leaves of a block.
  struct Visit {
    Range block;
    Index at;              // in the strips
    float tops[kQueries];  // against which its weights were taken
  };

  static constexpr Index kQueryWords = words_in<Dot>(kQueries);

  Index strip_size() const { return ceil_div(t_.keys, kKeys<Dot>) * kScores<Dot>; }

  void look_ahead(Index group, const Tile& tile, const Tile& next, bool has_next_group) {
    ahead_.clear();
    ahead_.add_queries(io_.dq, tile);
    ahead_.add_queries(t_.a.q, next);
    ahead_.add_queries(io_.dout, next);
    ahead_.add_keys(io_.dk, group, tile);
    ahead_.add_keys(io_.dv, group, tile);
    if (!has_next_group) return;
    ahead_.add_keys(t_.a.k, group + 1, tile);
    ahead_.add_keys(t_.a.v, group + 1, tile);
  }

  void take_tile(const Tile& tile, const KeySums& sums) {
    queries_.gather(t_.a.q, tile);
    douts_.gather(io_.dout, tile);
    Softmax<Dot> softmax(t_, tile, bias_[0]);
    alignas(64) float expected[kQueries] = {};
    const Index visits = recompute(tile, softmax, expected);

    const Right queries = queries_.by_query();
    const Right douts = douts_.by_query();
    const Index columns = round_up(t_.width, kLanes);
    const Index words = words_in<Dot>(tile.count);
    Target dq{.data = dq_[0], .stride = kQueries};
    for (Index i = visits - 1; i >= 0; --i) {  // the latest is still in the cache
      const Range block = visits_[i].block;
      differentiate(tile, visits_[i], softmax, expected);
      ahead_.fetch_some();
      // dQ^T += K^T dS^T;  dK += dS^T Q;  dV += P^T dO
      sum_over_keys<Dot>(t_, tile, block, key_columns_.of(block), dscores_by_key(), dq);
      ahead_.fetch_some();
      multiply<Dot>(block.size(), columns, words, {dscores(), kQueryWords}, queries, sums.dk(block));
      ahead_.fetch_some();
      multiply<Dot>(block.size(), columns, words, {shares(), kQueryWords}, douts, sums.dv(block));
      dq.add = true;
    }
    if (!dq.add) clear(matrix_of(dq.data, t_.width, kQueries, kQueries));
    float factors[kQueries];
    for (float& factor : factors) factor = t_.a.scale * t_.a.keep_scale;
    scatter(t_, tile, dq.data, factors, io_.dq);
  }

  // Fills the strips, and `expected` with each query's sum(P dP). Returns the number of visits.
  Index recompute(const Tile& tile, Softmax<Dot>& softmax, float* expected) {
    const Right queries = queries_.by_column();
    const Right douts = douts_.by_column();
    const Blocks<Dot> blocks(tile);
    Index visits = 0;
    for (Index i = 0; i < blocks.count(); ++i) {
      const Range block = blocks[i];
      const Index at = i * kScores<Dot>;
      float* weights = weights_[0] + at;
      float* dshares = dshares_[0] + at;
      float* kept = t_.a.keep.data ? kept_[0] + at : nullptr;
      float* sloped = t_.a.cap ? sloped_[0] + at : nullptr;
      if (!softmax.score(block, keys_.of(block), queries, weights, sloped)) continue;
      multiply<Dot>(block.size(), tile.padded, words_in<Dot>(t_.width), values_.of(block), douts, {dshares, kQueries});
      if (kept) {
        read_keep(t_, tile, block, kept);
        multiply_by(tile, block, dshares, kept);
      }
      Visit& visit = visits_[visits++];
      visit.block = block;
      visit.at = at;
      for (Index query = 0; query < tile.padded; query += kLanes) {
        ahead_.fetch_some();
        Vec weighted = {};
        softmax.weigh(block, query, weights, [&](Index key, Vec first, Vec second) __attribute__((always_inline)) {
          const Index pair = key * kQueries + query;
          weighted += first * load(dshares + pair) + second * load(dshares + pair + kQueries);
          store(weights + pair, first);
          store(weights + pair + kQueries, second);
        });
        store(expected + query, load(expected + query) * softmax.fading(query) + weighted);
        store(visit.tops + query, softmax.top(query));
      }
      if (kept) multiply_by(tile, block, kept, weights);
      if (sloped) multiply_by(tile, block, sloped, weights);
    }
    for (Index query = 0; query < tile.padded; query += kLanes)
      store(expected + query, load(expected + query) * softmax.normalizer(query, softmax.top(query)));
    return visits;
  }

  static void multiply_by(const Tile& tile, Range block, float* scores, const float* factors) {
    for_scores(tile, block, [=](Index at) { store(scores + at, load(scores + at) * load(factors + at)); });
  }

  // keep * P and dS as left operands, and dS as a right one.
  float* shares() const { return operands_[0]; }
  float* dscores() const { return operands_[1]; }
  float* dscores_by_key() const { return operands_[Dot::kEntries == 1 ? 1 : 2]; }

  // Makes those three, from squares of two keys and two vectors of queries.
  void differentiate(const Tile& tile, const Visit& visit, const Softmax<Dot>& softmax, const float* expected) const {
    const float* kept = (t_.a.keep.data ? kept_ : weights_)[0] + visit.at;
    const float* sloped = (t_.a.cap ? sloped_ : weights_)[0] + visit.at;
    const float* dshares = dshares_[0] + visit.at;
    float* const p_out = shares();
    float* const ds_out = dscores();
    float* const ds_by_key = dscores_by_key();
    const Index keys = visit.block.size();
    for (Index query = 0; query < tile.padded; query += 2 * kLanes) {
      const Index from[] = {query, min(query + kLanes, tile.padded - kLanes)};  // an odd last vector is taken twice
      Vec normalizers[2], means[2];
      PYFACT_EACH(j, 2) {
        normalizers[j] = softmax.normalizer(from[j], load(visit.tops + from[j]));
        means[j] = load(expected + from[j]);
      }
      for (Index key = 0; key < keys; key += 2) {
        Vec ds[2][2];
        PYFACT_EACH(i, 2) {
          Vec p[2];
          PYFACT_EACH(j, 2) {
            const Index at = (key + i) * kQueries + from[j];
            p[j] = load(kept + at) * normalizers[j];
            ds[i][j] = load(sloped + at) * normalizers[j] * (load(dshares + at) - means[j]);
          }
          const Index word = (key + i) * kQueryWords + query / Dot::kEntries;
          store_words<Dot>(p_out + word, p[0], p[1]);
          store_words<Dot>(ds_out + word, ds[i][0], ds[i][1]);
        }
        if (Dot::kEntries > 1) PYFACT_EACH(j, 2) store_key_pair<Dot>(ds_by_key, key, from[j], ds[0][j], ds[1][j]);
      }
    }
  }

  const Tiling& t_;
  const AttentionBackward& io_;
  const ByKey<Dot> keys_, values_;
  const ByColumn<Dot> key_columns_;
  QueryRows<Dot> queries_, douts_;
  Prefetcher ahead_;
  const Buffer weights_, dshares_;  // strips, of all of a tile's blocks
  const Buffer kept_, sloped_;      // strips of the weights times dropout's mask, and times the cap's slope
  const Buffer bias_, operands_, dq_;
  std::vector<Visit> visits_;
};

}  // namespace pyfact::PYFACT_LEVEL::attention
