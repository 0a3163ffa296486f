// A tile's softmax, one block of keys at a time. Weights are taken against the top score so far, so what was summed
// over earlier blocks fades when a later one raises it.
#pragma once

#include "ops/attention/operands.h"

namespace pyfact::PYFACT_LEVEL::attention {

// `exp2_negative` to one part in 10,000, for what is rounded to bf16 next.
PYFACT_INLINE Vec rough_exp2_negative(Vec x) {
  const float round = 12582912.f + 127;
  const Vec shifted = x + round;
  const Vec f = x - (shifted - round);
  const Vec series = 1.f + f * (0.69328293f + f * (0.24221096f + f * 0.05500893f));
  return x < -60.f ? Vec{} : series * (Vec)((Bits)shifted << 23);
}

// Near zero the quotient would lose its low digits, which a large cap then magnifies.
PYFACT_INLINE Vec precise_tanh(Vec x) {
  const Vec x2 = x * x;
  const Vec series = x + x * x2 * (-1.f / 3 + x2 * (2.f / 15 + x2 * (-17.f / 315 + x2 * (62.f / 2835))));
  const Vec decay = exp2_negative((x < 0.f ? x : -x) * (2 * kLog2E));
  const Vec size = (1.f - decay) / (1.f + decay);
  return x2 < 0.0625f ? series : x < 0.f ? -size : size;
}

// Calls body(offset) for each vector of a block's scores.
template <class Body>
PYFACT_INLINE void for_scores(const Tile& tile, Range block, Body body) {
  for (Index key = 0; key < block.size(); ++key)
    for (Index query = 0; query < tile.padded; query += kLanes) body(key * kQueries + query);
}

// A block of a mask's rows, one for each query, laid out as scores. Four flags are turned as one word.
inline void turn_flags(const Tiling& t, const Tile& tile, Range block, const Row* rows, Vec yes, Vec no, float* out) {
  for (Index query = 0; query < tile.padded; query += kLanes)
    for (Index key = 0; key < block.size(); key += 4 * kLanes) {
      const Index first = block.begin + key;
      Vec square[kLanes];
      PYFACT_EACH(i, kLanes) {
        square[i] = load_bytes<Vec>(rows[min(query + i, tile.count - 1)].data + first, t.keys - first);
      }
      transpose(square);
      for (Index word = 0; word < min(kLanes, ceil_div(block.size() - key, 4)); ++word)
        PYFACT_EACH(i, 4) {
          const Vec entries = ((Bits)square[word] & 0xffu << 8 * i) != 0 ? yes : no;
          store(out + (key + 4 * word + i) * kQueries + query, entries);
        }
    }
}

inline void turn_numbers(const Tiling& t, const Tile& tile, Range block, const Row* rows, float* out) {
  for (Index query = 0; query < tile.padded; query += kLanes)
    for (Index key = 0; key < block.size(); key += kLanes) {
      const Index first = block.begin + key;
      Vec square[kLanes];
      for (Index i = 0; i < kLanes; ++i) square[i] = rows[min(query + i, tile.count - 1)].get(first, t.keys - first);
      transpose(square);
      PYFACT_EACH(i, kLanes) store(out + (key + i) * kQueries + query, square[i]);
    }
}

// Dropout's mask, as ones and zeros.
inline void read_keep(const Tiling& t, const Tile& tile, Range block, float* out) {
  Row rows[kQueries];
  for (Index i = 0; i < tile.count; ++i) rows[i] = t.keep_row(tile.sample, tile.heads[i], tile.tokens[i]);
  turn_flags(t, tile, block, rows, splat(1), splat(0), out);
}

template <class Dot>
class Softmax {
 public:
  Softmax(const Tiling& t, const Tile& tile, float* bias)
      : t_(t),
        tile_(tile),
        bias_(bias),
        is_raw_(!tile.masked && !t.a.cap && t.a.scale > 0),
        rate_(is_raw_ ? t.a.scale * kLog2E : kLog2E) {
    for (Index query = 0; query < kQueries; ++query) {
      tops_[query] = -kInfinity;
      totals_[query] = 0;
    }
  }

  // Makes a block's scores, and with a cap its `slopes` if asked. Returns false instead if the mask hides the block.
  bool score(Range block, Left keys, Right queries, float* scores, float* slopes = nullptr) {
    if (tile_.masked && !read_bias(block)) return false;
    multiply<Dot>(block.size(), tile_.padded, words_in<Dot>(t_.width), keys, queries, {scores, kQueries});
    if (!is_raw_) adjust(block, scores, slopes);
    hide(block, {block.begin, min(block.end, tile_.common.begin)}, scores);
    hide(block, {max(block.begin, tile_.common.end), block.end}, scores);
    raise_tops(block, scores);
    return true;
  }

  // Calls take(key, first, second) with the weights of each pair of the block's keys, for one vector of queries.
  template <class Take>
  PYFACT_INLINE void weigh(Range block, Index query, const float* scores, Take take) {
    const Vec shift = shift_of(top(query));
    const float rate = rate_;
    const auto weight = [&](Index key) __attribute__((always_inline)) {
      const Vec exponent = (load(scores + key * kQueries + query) - shift) * rate;
      return Dot::kType == Type::f32 ? exp2_negative(exponent) : rough_exp2_negative(exponent);
    };
    Vec total = {};
    for (Index key = 0; key < block.size(); key += 2) {
      const Vec first = weight(key);
      const Vec second = weight(key + 1);
      total += first + second;
      take(key, first, second);
    }
    store(totals_ + query, load(totals_ + query) * fading(query) + total);
  }

  Vec top(Index query) const { return load(tops_ + query); }

  // What the latest block does to earlier sums.
  Vec fading(Index query) const { return load(fadings_ + query); }

  // After the last block: what turns weights that were taken against `then` into shares of 1.
  Vec normalizer(Index query, Vec then) const {
    const Vec total = load(totals_ + query);
    return total == 0.f ? Vec{} : faded(then, top(query)) / total;  // a query that sees no key gives zeros
  }

 private:
  static PYFACT_INLINE Vec shift_of(Vec top) { return top == -kInfinity ? Vec{} : top; }
  PYFACT_INLINE Vec faded(Vec then, Vec now) const { return exp2_negative((then - shift_of(now)) * rate_); }

  // Returns whether any of the block's keys counts.
  bool read_bias(Range block) const {
    Row rows[kQueries];
    for (Index i = 0; i < tile_.count; ++i) rows[i] = t_.mask_row(tile_.sample, tile_.heads[i], tile_.tokens[i]);
    if (t_.a.mask.type == Type::flag)
      turn_flags(t_, tile_, block, rows, splat(0), splat(-kInfinity), bias_);
    else
      turn_numbers(t_, tile_, block, rows, bias_);
    Vec seen = {};
    for_scores(tile_, block, [&](Index at) {
      seen = load(bias_ + at) <= hiding_bias(top(at % kQueries)) ? seen : splat(1);
    });
    return largest(seen) > 0;
  }

  void adjust(Range block, float* scores, float* slopes) const {
    const float scale = t_.a.scale;
    const float cap = t_.a.cap;
    const float* bias = tile_.masked ? bias_ : nullptr;
    const bool only_hides = t_.a.mask.type == Type::flag;  // then even a NaN is hidden
    for_scores(tile_, block, [&](Index at) {
      Vec score = load(scores + at) * scale;
      if (cap) {
        const Vec bounded = precise_tanh(score * (1 / cap));
        if (slopes) store(slopes + at, 1.f - bounded * bounded);
        score = bounded * cap;
      }
      if (bias) score = only_hides ? (load(bias + at) < 0.f ? load(bias + at) : score) : score + load(bias + at);
      store(scores + at, score);
    });
  }

  // Of these keys, those outside each query's sight.
  void hide(Range block, Range keys, float* scores) const {
    for (Index query = 0; query < tile_.padded; query += kLanes) {
      const Ints begins = load_bytes<Ints>(tile_.begins + query, sizeof(Ints));
      const Ints ends = load_bytes<Ints>(tile_.ends + query, sizeof(Ints));
      for (Index key = keys.begin; key < keys.end; ++key) {
        float* at = scores + (key - block.begin) * kQueries + query;
        const Vec from_begin = splat_index(key) >= begins ? load(at) : splat(-kInfinity);
        store(at, splat_index(key) < ends ? from_begin : splat(-kInfinity));
      }
    }
  }

  void raise_tops(Range block, const float* scores) {
    for (Index query = 0; query < tile_.padded; query += kLanes) {
      const Vec before = top(query);
      Vec now = before;
      for (Index key = 0; key < block.size(); key += 2) {
        const float* at = scores + key * kQueries + query;
        now = larger(larger(load(at), load(at + kQueries)), now);
      }
      store(tops_ + query, now);
      store(fadings_ + query, faded(before, now));
    }
  }

  const Tiling& t_;
  const Tile& tile_;
  float* const bias_;
  const bool is_raw_;  // the scores are left as the product gives them, and the scale is in the rate
  const float rate_;   // from a score to an exponent of 2
  alignas(64) float tops_[kQueries], totals_[kQueries], fadings_[kQueries];
};

}  // namespace pyfact::PYFACT_LEVEL::attention
