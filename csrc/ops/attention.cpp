// Multi-head attention, one head and one tile of queries at a time against all their keys. Sums and the softmax are in
// fp32. bf16 is multiplied as such where the CPU can.
// The backward pass recomputes whole rows of the softmax, so the forward pass leaves nothing for it.
#include "ops/attention.h"

#include "gemm/pack.h"
#include "parallel.h"

namespace pyfact::PYFACT_LEVEL {
namespace {

template <bool Pairs>
constexpr Index kTileRows = kOnAmx<Pairs> ? 64 : 48;

struct Shape {
  Index tokens, keys, width;  // of a sample's queries, its keys, and a head
  Index key_stride, width_stride;

  explicit Shape(const Attention& a)
      : tokens(a.q.rows / a.batch), keys(a.k.rows / a.batch), width(a.q.columns / a.heads),
        key_stride(round_up(keys, kLanes)), width_stride(round_up(width, kLanes)) {}
};

struct Head {
  const Attention& attention;
  Index sample, head, width;

  Head(const Attention& a, Index index) : attention(a), sample(index / a.heads), head(index % a.heads), width(a.q.columns / a.heads) {}

  Matrix of(const Matrix& m, Index token, Index tokens) const {
    return part_of(m, sample * (m.rows / attention.batch) + token, tokens, head * width, width);
  }

  Row mask(Index query) const {
    const Attention& a = attention;
    return row_of(a.mask, query).from(sample * a.mask_batch_stride + head * a.mask_head_stride);
  }

  Row keep(Index query) const {
    return row_of(attention.keep, (sample * attention.heads + head) * attention.queries + query);
  }

  // How many keys the queries before `end` can see.
  Index visible(Index end, Index keys) const { return attention.causal ? min(keys, end) : keys; }
};

// Scores become exp(scale * score + mask - their maximum), padded with zeros to `padded`. Returns what makes them sum to 1.
float exponentiate(float* scores, Index count, Index padded, float scale, const Row mask) {
  Vec top = splat(-kInfinity), total = {};
  for_vectors(count, PYFACT_LANES_BODY(i, n) {
    Vec v = load(scores + i) * scale;
    if (mask) v += mask.type == Type::flag ? (mask.get(i, n) > 0.f ? Vec{} : splat(-kInfinity)) : mask.get(i, n);
    v = first_lanes(v, n, -kInfinity);
    store(scores + i, v);
    top = larger(v, top);
  });
  const float highest = largest(top), shift = highest == -kInfinity ? 0 : highest;
  Index i = 0;
  for (; i < count; i += kLanes) {
    const Vec v = exp2_negative((load(scores + i) - shift) * kLog2E);
    store(scores + i, v);
    total += v;
  }
  for (; i < padded; i += kLanes) store(scores + i, Vec{});
  const float mass = sum(total);
  return mass == 0 ? 0 : 1 / mass;  // a query that may see no key gives zeros, as in torch
}

// A tile of rows as an operand of products along its rows, and of products down its columns.
template <bool Pairs>
class Operand {
 public:
  Operand(Index stride, int threads)
      : stride_(stride), along_(kTileRows<Pairs> * stride, threads), down_(Pairs * kTileRows<Pairs> * stride, threads) {}

  Left along(Index thread, const Matrix& tile) const {
    if (is_ready(tile)) return {floats_of(tile), stride_};
    pack_left<Pairs>(tile, along_[thread], stride_);
    return {along_[thread], stride_};
  }

  // Words of one row each, or of two neighbouring rows. In fp32 it follows a call of `along` on the same tile.
  const float* down(Index thread, const Matrix& tile) const {
    if (!Pairs) return is_ready(tile) ? floats_of(tile) : along_[thread];
    const Matrix columns = transposed(tile);
    for (Index word = 0; word < padded_words<Pairs>(tile.rows); ++word)
      for (Index i = 0; i < tile.columns; i += kLanes)
        store(down_[thread] + word * stride_ + i, 2 * word < tile.rows ? words_across<Pairs>(columns, i, word) : Vec{});
    return down_[thread];
  }

  // The tile's transpose, as a left operand.
  Left turned(Index thread, const Matrix& tile) const {
    if (!kOnAmx<Pairs>) return {down(thread, tile), 1, stride_};
    pack_left<Pairs>(transposed(tile), down_[thread], kTileRows<Pairs> / 2);
    return {down_[thread], kTileRows<Pairs> / 2};
  }

 private:
  bool is_ready(const Matrix& tile) const {
    return !Pairs && tile.type == Type::f32 && tile.row_stride == stride_ && tile.columns % kLanes == 0;
  }

  Index stride_;
  Buffer along_, down_;
};

int threads_for(const Attention& a, const Shape& s, Index tasks, int threads) {
  const Index work = a.batch * a.heads * (a.queries + kLanes) * s.keys * s.width / kLanes;
  return int(min(PYFACT_LEVEL::threads_for(work, threads), tasks));
}

template <bool Pairs>
void forward(const Attention& a, Matrix out, int threads) {
  const Shape s(a);
  const Index tiles = ceil_div(a.queries, kTileRows<Pairs>), tasks = a.batch * a.heads * tiles, width_words = words_in<Pairs>(s.width);
  threads = threads_for(a, s, tasks, threads);
  const Buffer packed_keys(packed_size(padded_words<Pairs>(s.width), s.keys), threads);
  const Buffer packed_values(packed_size(padded_words<Pairs>(s.keys), s.width), threads);
  const Buffer score_tiles(kTileRows<Pairs> * s.key_stride, threads), row_tiles(kTileRows<Pairs> * s.width_stride, threads);
  const Operand<Pairs> q(s.width_stride, threads), shares(s.key_stride, threads);

  parallel(tasks, threads, [&](Index thread, Index begin, Index end) {
    float *scores = score_tiles[thread], *tile = row_tiles[thread], normalizers[kTileRows<Pairs>];
    Right keys{}, values{};
    for (Index task = begin; task < end; ++task) {
      const Head head(a, task / tiles);
      const Index query = task % tiles * kTileRows<Pairs>, rows = min(kTileRows<Pairs>, a.queries - query);
      if (task == begin || query == 0) {
        keys = pack_right<Pairs>(head.of(a.k, 0, s.keys), packed_keys[thread]);
        values = pack_right<Pairs>(transposed(head.of(a.v, 0, s.keys)), packed_values[thread]);
      }
      const Index seen = head.visible(query + rows, s.keys), padded = round_up(seen, kLanes);
      multiply<Pairs>(rows, padded, width_words, q.along(thread, head.of(a.q, query, rows)), keys, {scores, s.key_stride});
      for (Index i = 0; i < rows; ++i) {
        float* row = scores + i * s.key_stride;
        normalizers[i] = exponentiate(row, head.visible(query + i + 1, s.keys), padded, a.scale, head.mask(query + i));
        if (const Row keep = head.keep(query + i))
          for_vectors(seen, PYFACT_LANES_BODY(j, n) { store(row + j, load(row + j) * keep.get(j, n)); });
      }
      const Left weights = shares.along(thread, matrix_of(scores, rows, padded, s.key_stride));
      multiply<Pairs>(rows, s.width_stride, words_in<Pairs>(seen), weights, values, {tile, s.width_stride});
      const Matrix target = head.of(out, query, rows);
      for (Index i = 0; i < rows; ++i)
        copy_row(row_of(tile + i * s.width_stride), s.width, row_of(target, i), normalizers[i] * a.keep_scale);
    }
  });
}

// Scores become keep * P, and dO V^T becomes dS = P (dP - sum(P dP)), with dP = keep * (dO V^T).
void softmax_backward(const Head& head, Index query, Index keys, Index seen, float* p, float* ds) {
  const Index visible = head.visible(query + 1, keys), padded = round_up(seen, kLanes);
  const float normalizer = exponentiate(p, visible, padded, head.attention.scale, head.mask(query));
  const Row keep = head.keep(query);
  Vec weighted = {};
  for_vectors(seen, PYFACT_LANES_BODY(j, n) {
    if (keep) store(ds + j, load(ds + j) * keep.get(j, n));
    weighted += load(p + j) * load(ds + j);
  });
  const float expected = sum(weighted) * normalizer;
  for_vectors(seen, PYFACT_LANES_BODY(j, n) {
    const Vec share = load(p + j) * normalizer;
    store(ds + j, share * (load(ds + j) - expected));
    store(p + j, keep ? share * keep.get(j, n) : share);
  });
}

template <bool Pairs>
void backward(const Attention& a, const AttentionBackward& io, int threads) {
  const Shape s(a);
  threads = threads_for(a, s, a.batch * a.heads, threads);
  const Index key_rows = s.keys * s.width_stride, width_words = words_in<Pairs>(s.width);
  const Index by_width = packed_size(padded_words<Pairs>(s.width), s.keys);
  const Buffer packed_keys(by_width, threads), packed_values(by_width, threads);
  const Buffer plain_keys(packed_size(padded_words<Pairs>(s.keys), s.width), threads), key_sums(2 * key_rows, threads);
  const Buffer score_tiles(2 * kTileRows<Pairs> * s.key_stride, threads), row_tiles(kTileRows<Pairs> * s.width_stride, threads);
  const Operand<Pairs> q(s.width_stride, threads), dout(s.width_stride, threads), by_key(s.key_stride, threads);

  parallel(a.batch * a.heads, threads, [&](Index thread, Index begin, Index end) {
    float *shares = score_tiles[thread], *dscores = shares + kTileRows<Pairs> * s.key_stride;
    float *dq = row_tiles[thread], *dk = key_sums[thread], *dv = dk + key_rows;
    for (Index index = begin; index < end; ++index) {
      const Head head(a, index);
      const Right keys = pack_right<Pairs>(head.of(a.k, 0, s.keys), packed_keys[thread]);
      const Right values = pack_right<Pairs>(head.of(a.v, 0, s.keys), packed_values[thread]);
      const Right keys_by_row = pack_right<Pairs>(transposed(head.of(a.k, 0, s.keys)), plain_keys[thread]);
      std::memset(dk, 0, 2 * key_rows * sizeof(float));
      for (Index query = 0; query < a.queries; query += kTileRows<Pairs>) {
        const Index rows = min(kTileRows<Pairs>, a.queries - query), row_words = words_in<Pairs>(rows);
        const Index seen = head.visible(query + rows, s.keys), padded = round_up(seen, kLanes);
        const Matrix q_rows = head.of(a.q, query, rows), dout_rows = head.of(io.dout, query, rows);
        multiply<Pairs>(rows, padded, width_words, q.along(thread, q_rows), keys, {shares, s.key_stride});
        multiply<Pairs>(rows, padded, width_words, dout.along(thread, dout_rows), values, {dscores, s.key_stride});
        for (Index i = 0; i < rows; ++i)
          softmax_backward(head, query + i, s.keys, seen, shares + i * s.key_stride, dscores + i * s.key_stride);

        // dQ = dS K;  dK += dS^T Q;  dV += P^T dO.  The scales follow when they are written.
        const Matrix ds = matrix_of(dscores, rows, padded, s.key_stride), p = matrix_of(shares, rows, padded, s.key_stride);
        multiply<Pairs>(rows, s.width_stride, words_in<Pairs>(seen), by_key.along(thread, ds), keys_by_row, {dq, s.width_stride});
        multiply<Pairs>(seen, s.width_stride, row_words, by_key.turned(thread, ds),
                        {q.down(thread, q_rows), s.width_stride}, {dk, s.width_stride, true});
        multiply<Pairs>(seen, s.width_stride, row_words, by_key.turned(thread, p),
                        {dout.down(thread, dout_rows), s.width_stride}, {dv, s.width_stride, true});
        copy(matrix_of(dq, rows, s.width, s.width_stride), head.of(io.dq, query, rows), a.scale * a.keep_scale);
      }
      clear(head.of(io.dq, a.queries, s.tokens - a.queries));
      copy(matrix_of(dk, s.keys, s.width, s.width_stride), head.of(io.dk, 0, s.keys), a.scale * a.keep_scale);
      copy(matrix_of(dv, s.keys, s.width, s.width_stride), head.of(io.dv, 0, s.keys), a.keep_scale);
    }
  });
}

bool takes_pairs(const Attention& a) {
  return kHasPairs && a.q.type == Type::bf16 && a.k.type == Type::bf16 && a.v.type == Type::bf16;
}

}  // namespace

void attention_forward(const Attention& a, Matrix out, int threads) {
  (takes_pairs(a) ? forward<kHasPairs> : forward<false>)(a, out, threads);
}

void attention_backward(const Attention& a, const AttentionBackward& io, int threads) {
  (takes_pairs(a) ? backward<kHasPairs> : backward<false>)(a, io, threads);
}

}  // namespace pyfact::PYFACT_LEVEL
