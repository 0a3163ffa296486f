// Multi-head attention in fp32, one head and one tile of queries at a time against all their keys.
// The backward pass recomputes whole rows of the softmax, so the forward pass leaves nothing for it.
#include "pack.h"
#include "parallel.h"

namespace pyfact::PYFACT_LEVEL {
namespace {

constexpr Index kTileRows = 48;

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

// Scores become exp(score - their maximum), padded with zeros to `padded`. Returns what makes them sum to 1.
float exponentiate(float* scores, Index count, Index padded, const Row mask) {
  Vec top = splat(-kInfinity), total = {};
  for_vectors(count, PYFACT_LANES_BODY(i, n) {
    Vec v = load(scores + i);
    if (mask) v += mask.type == Type::flag ? (mask.get(i, n) > 0.f ? Vec{} : splat(-kInfinity)) : mask.get(i, n);
    v = first_lanes(v, n, -kInfinity);
    if (mask || n < kLanes) store(scores + i, v);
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

// Rows that serve as a left operand, and as a right one, whose padding is read.
Matrix stage(const Matrix& source, float* buffer, Index stride, float factor = 1) {
  for (Index row = 0; row < source.rows; ++row) {
    const Row from = row_of(source, row);
    for_vectors(source.columns, PYFACT_LANES_BODY(i, n) { store(buffer + row * stride + i, from.get(i, n) * factor); });
  }
  return matrix_of(buffer, source.rows, source.columns, stride);
}

int threads_for(const Attention& a, const Shape& s, Index tasks, int threads) {
  const Index work = a.batch * a.heads * (a.queries + kLanes) * s.keys * s.width / kLanes;
  return int(min(PYFACT_LEVEL::threads_for(work, threads), tasks));
}

}  // namespace

void attention_forward(const Attention& a, Matrix out, int threads) {
  const Shape s(a);
  const Index tiles = ceil_div(a.queries, kTileRows), tasks = a.batch * a.heads * tiles;
  threads = threads_for(a, s, tasks, threads);
  const Buffer packed_keys(packed_size(s.width, s.keys), threads), packed_values(packed_size(s.keys, s.width), threads);
  const Buffer score_tiles(kTileRows * s.key_stride, threads), row_tiles(kTileRows * s.width_stride, threads);

  parallel(tasks, threads, [&](Index thread, Index begin, Index end) {
    float *scores = score_tiles[thread], *tile = row_tiles[thread], normalizers[kTileRows];
    Right keys{}, values{};
    for (Index task = begin; task < end; ++task) {
      const Head head(a, task / tiles);
      const Index query = task % tiles * kTileRows, rows = min(kTileRows, a.queries - query);
      if (task == begin || query == 0) {
        keys = pack_right(head.of(a.k, 0, s.keys), packed_keys[thread]);
        values = pack_right(transposed(head.of(a.v, 0, s.keys)), packed_values[thread]);
      }
      const Index seen = head.visible(query + rows, s.keys), padded = round_up(seen, kLanes);
      stage(head.of(a.q, query, rows), tile, s.width_stride, a.scale);
      multiply(rows, padded, s.width, {tile, s.width_stride}, keys, {scores, s.key_stride});
      for (Index i = 0; i < rows; ++i) {
        float* row = scores + i * s.key_stride;
        normalizers[i] = exponentiate(row, head.visible(query + i + 1, s.keys), padded, head.mask(query + i));
        if (const Row keep = head.keep(query + i))
          for_vectors(seen, PYFACT_LANES_BODY(j, n) { store(row + j, load(row + j) * keep.get(j, n)); });
      }
      multiply(rows, s.width_stride, seen, {scores, s.key_stride}, values, {tile, s.width_stride});
      const Matrix target = head.of(out, query, rows);
      for (Index i = 0; i < rows; ++i)
        copy_row(row_of(tile + i * s.width_stride), s.width, row_of(target, i), normalizers[i] * a.keep_scale);
    }
  });
}

void attention_backward(const Attention& a, const AttentionBackward& io, int threads) {
  const Shape s(a);
  threads = threads_for(a, s, a.batch * a.heads, threads);
  const Index key_rows = s.keys * s.width_stride, query_rows = kTileRows * s.width_stride;
  const Buffer packed_keys(packed_size(s.width, s.keys), threads), packed_values(packed_size(s.width, s.keys), threads);
  const Buffer plain_keys(packed_size(s.keys, s.width), threads), key_sums(2 * key_rows, threads);
  const Buffer score_tiles(2 * kTileRows * s.key_stride, threads), row_tiles(3 * query_rows, threads);

  parallel(a.batch * a.heads, threads, [&](Index thread, Index begin, Index end) {
    float *shares = score_tiles[thread], *dscores = shares + kTileRows * s.key_stride;
    float *q = row_tiles[thread], *dout = q + query_rows, *dq = dout + query_rows;
    float *dk = key_sums[thread], *dv = dk + key_rows;
    for (Index index = begin; index < end; ++index) {
      const Head head(a, index);
      const Right keys = pack_right(head.of(a.k, 0, s.keys), packed_keys[thread]);
      const Right values = pack_right(head.of(a.v, 0, s.keys), packed_values[thread]);
      const Right keys_by_row = pack_right(transposed(head.of(a.k, 0, s.keys)), plain_keys[thread]);
      std::memset(dk, 0, 2 * key_rows * sizeof(float));
      for (Index query = 0; query < a.queries; query += kTileRows) {
        const Index rows = min(kTileRows, a.queries - query);
        const Index seen = head.visible(query + rows, s.keys), padded = round_up(seen, kLanes);
        stage(head.of(a.q, query, rows), q, s.width_stride, a.scale);
        stage(head.of(io.dout, query, rows), dout, s.width_stride, a.keep_scale);
        multiply(rows, padded, s.width, {q, s.width_stride}, keys, {shares, s.key_stride});
        multiply(rows, padded, s.width, {dout, s.width_stride}, values, {dscores, s.key_stride});

        // dS = P (dP - sum(P dP)), with dP = keep * (dO V^T);  P then becomes keep * P
        for (Index i = 0; i < rows; ++i) {
          float *p = shares + i * s.key_stride, *ds = dscores + i * s.key_stride;
          const float normalizer = exponentiate(p, head.visible(query + i + 1, s.keys), padded, head.mask(query + i));
          const Row keep = head.keep(query + i);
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

        // dQ = scale dS K;  dK += dS^T (scale Q);  dV += P^T dO
        multiply(rows, s.width_stride, seen, {dscores, s.key_stride}, keys_by_row, {dq, s.width_stride});
        multiply(seen, s.width_stride, rows, {dscores, 1, s.key_stride}, {q, s.width_stride}, {dk, s.width_stride, true});
        multiply(seen, s.width_stride, rows, {shares, 1, s.key_stride}, {dout, s.width_stride}, {dv, s.width_stride, true});
        copy(matrix_of(dq, rows, s.width, s.width_stride), head.of(io.dq, query, rows), a.scale);
      }
      clear(head.of(io.dq, a.queries, s.tokens - a.queries));
      copy(matrix_of(dk, s.keys, s.width, s.width_stride), head.of(io.dk, 0, s.keys));
      copy(matrix_of(dv, s.keys, s.width, s.width_stride), head.of(io.dv, 0, s.keys));
    }
  });
}

}  // namespace pyfact::PYFACT_LEVEL
