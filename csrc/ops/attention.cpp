// Multi-head attention, one head and one tile of queries at a time against all their keys. Sums and the softmax are in
// fp32. bf16 is multiplied as such where the CPU can.
// The backward pass recomputes whole rows of the softmax, so the forward pass leaves nothing for it.
#include "ops/attention.h"

#include "gemm/pack.h"
#include "parallel.h"

namespace pyfact::PYFACT_LEVEL {
namespace {

template <class Dot>
constexpr Index kTileRows = round_up(48, Dot::RegisterTile::kRows);

struct Shape {
  Index tokens;        // of a sample
  Index keys;          // of a sample
  Index width;         // of a head
  Index key_stride;    // of a row with an entry for each key
  Index width_stride;  // of a row as wide as a head

  explicit Shape(const Attention& a)
      : tokens(a.q.rows / a.batch),
        keys(a.k.rows / a.batch),
        width(a.q.columns / a.heads),
        key_stride(round_up(keys, kLanes)),
        width_stride(round_up(width, kLanes)) {}
};

struct Head {
  const Attention& attention;
  Index sample, head, width;

  Head(const Attention& a, Index index)
      : attention(a), sample(index / a.heads), head(index % a.heads), width(a.q.columns / a.heads) {}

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

// Each thread's room for a tile of rows, as an operand of products along its rows and of products down its columns.
template <class Dot>
class TileOperand {
 public:
  TileOperand(Index stride, int threads)
      : stride_(stride),
        along_(kTileRows<Dot> * stride, threads),
        down_(kIsF32 ? 0 : kTileRows<Dot> * stride, threads) {}

  Left along(Index thread, const Matrix& tile) const {
    if (is_ready(tile)) return {floats_of(tile), stride_};
    pack_left<Dot>(Dense{tile}, along_[thread], stride_);
    return {along_[thread], stride_};
  }

  // Words whose entries come from neighbouring rows. In fp32 it follows a call of `along` on the same tile.
  Right down(Index thread, const Matrix& tile) const {
    if (kIsF32) return {is_ready(tile) ? floats_of(tile) : along_[thread], stride_};
    const Dense columns{transposed(tile)};
    const Index words = words_in<Dot>(tile.rows);
    for (Index word = 0; word < padded_words<Dot>(tile.rows); ++word)
      for (Index i = 0; i < tile.columns; i += kLanes)
        store(down_[thread] + word * stride_ + i, word < words ? words_across<Dot>(columns, i, word) : Vec{});
    return {down_[thread], stride_};
  }

  // The tile's transpose, as a left operand.
  Left turned(Index thread, const Matrix& tile) const {
    if (Dot::RegisterTile::kTakesAnyStrides)
      return {.data = down(thread, tile).data, .row_stride = 1, .inner_stride = stride_};
    constexpr Index kWords = words_in<Dot>(kTileRows<Dot>);
    pack_left<Dot>(Dense{transposed(tile)}, down_[thread], kWords);
    return {down_[thread], kWords};
  }

 private:
  static constexpr bool kIsF32 = Dot::kType == Type::f32;

  bool is_ready(const Matrix& tile) const {
    return kIsF32 && tile.type == Type::f32 && tile.row_stride == stride_ && tile.columns % kLanes == 0;
  }

  Index stride_;
  Buffer along_;
  Buffer down_;
};

// Each thread's room for a head's keys or values as a right operand, [outer, inner].
template <class Dot>
class HeadOperand {
 public:
  HeadOperand(Index outer, Index inner, int threads) : packed_(packed_size(padded_words<Dot>(inner), outer), threads) {}
  Right pack(Index thread, const Matrix& m) const { return pack_right<Dot>(Dense{m}, packed_[thread]); }

 private:
  Buffer packed_;
};

// Some queries of one head, and how many keys they can see.
struct QueryTile {
  Index first;
  Index rows;
  Index seen;
  Index padded_seen;
};

template <class Dot>
QueryTile tile_from(const Head& head, Index first, Index keys) {
  const Index rows = min(kTileRows<Dot>, head.attention.queries - first);
  const Index seen = head.visible(first + rows, keys);
  return {.first = first, .rows = rows, .seen = seen, .padded_seen = round_up(seen, kLanes)};
}

template <class Dot>
class Forward {
 public:
  Forward(const Attention& a, const Matrix& out, int threads)
      : a_(a),
        s_(a),
        out_(out),
        keys_(s_.keys, s_.width, threads),
        values_(s_.width, s_.keys, threads),
        scores_(kTileRows<Dot> * s_.key_stride, threads),
        sums_(kTileRows<Dot> * s_.width_stride, threads),
        q_(s_.width_stride, threads),
        shares_(s_.key_stride, threads) {}

  static Index tiles_per_head(const Attention& a) { return ceil_div(a.queries, kTileRows<Dot>); }

  // The tiles of all heads are numbered in one sequence.
  void take_tiles(Index thread, Index begin, Index end) const {
    const Index tiles = tiles_per_head(a_);
    Right keys{};
    Right values{};
    for (Index index = begin; index < end; ++index) {
      const Head head(a_, index / tiles);
      const QueryTile tile = tile_from<Dot>(head, index % tiles * kTileRows<Dot>, s_.keys);
      if (index == begin || tile.first == 0) {
        keys = keys_.pack(thread, head.of(a_.k, 0, s_.keys));
        values = values_.pack(thread, transposed(head.of(a_.v, 0, s_.keys)));
      }
      take_tile(thread, head, tile, keys, values);
    }
  }

 private:
  void take_tile(Index thread, const Head& head, const QueryTile tile, Right keys, Right values) const {
    // S = Q K^T
    float* scores = scores_[thread];
    const Left q = q_.along(thread, head.of(a_.q, tile.first, tile.rows));
    multiply<Dot>(tile.rows, tile.padded_seen, words_in<Dot>(s_.width), q, keys, {scores, s_.key_stride});

    // P = keep * exp(S), not yet normalised
    float normalizers[kTileRows<Dot>];
    for (Index i = 0; i < tile.rows; ++i) {
      const Index query = tile.first + i;
      float* row = scores + i * s_.key_stride;
      const Index visible = head.visible(query + 1, s_.keys);
      normalizers[i] = exponentiate(row, visible, tile.padded_seen, a_.scale, head.mask(query));
      if (const Row keep = head.keep(query))
        for_vectors(tile.seen, PYFACT_LANES_BODY(j, n) { store(row + j, load(row + j) * keep.get(j, n)); });
    }

    // O = P V
    float* sums = sums_[thread];
    const Left shares = shares_.along(thread, matrix_of(scores, tile.rows, tile.padded_seen, s_.key_stride));
    multiply<Dot>(tile.rows, s_.width_stride, words_in<Dot>(tile.seen), shares, values, {sums, s_.width_stride});
    const Matrix out = head.of(out_, tile.first, tile.rows);
    for (Index i = 0; i < tile.rows; ++i)
      copy_row(row_of(sums + i * s_.width_stride), s_.width, row_of(out, i), normalizers[i] * a_.keep_scale);
  }

  const Attention& a_;
  const Shape s_;
  const Matrix out_;
  const HeadOperand<Dot> keys_, values_;
  const Buffer scores_, sums_;
  const TileOperand<Dot> q_, shares_;
};

template <class Dot>
class Backward {
 public:
  Backward(const Attention& a, const AttentionBackward& io, int threads)
      : a_(a),
        s_(a),
        io_(io),
        keys_(s_.keys, s_.width, threads),
        values_(s_.keys, s_.width, threads),
        turned_keys_(s_.width, s_.keys, threads),
        dk_and_dv_(2 * key_sums(), threads),
        p_and_ds_(2 * tile_scores(), threads),
        dq_(kTileRows<Dot> * s_.width_stride, threads),
        q_(s_.width_stride, threads),
        dout_(s_.width_stride, threads),
        scores_(s_.key_stride, threads) {}

  // The scales are applied as the gradients are written.
  void take_head(Index thread, const Head& head) const {
    const Matrix k = head.of(a_.k, 0, s_.keys);
    const Packed packed{
        .keys = keys_.pack(thread, k),
        .values = values_.pack(thread, head.of(a_.v, 0, s_.keys)),
        .turned_keys = turned_keys_.pack(thread, transposed(k)),
    };
    std::memset(dk_and_dv_[thread], 0, 2 * key_sums() * sizeof(float));
    for (Index first = 0; first < a_.queries; first += kTileRows<Dot>)
      take_tile(thread, head, tile_from<Dot>(head, first, s_.keys), packed);
    clear(head.of(io_.dq, a_.queries, s_.tokens - a_.queries));
    write(dk(thread), head.of(io_.dk, 0, s_.keys), a_.scale * a_.keep_scale);
    write(dv(thread), head.of(io_.dv, 0, s_.keys), a_.keep_scale);
  }

 private:
  struct Packed {
    Right keys, values, turned_keys;
  };

  Index key_sums() const { return s_.keys * s_.width_stride; }
  Index tile_scores() const { return kTileRows<Dot> * s_.key_stride; }
  float* dk(Index thread) const { return dk_and_dv_[thread]; }
  float* dv(Index thread) const { return dk_and_dv_[thread] + key_sums(); }

  void write(const float* sums, const Matrix& gradient, float scale) const {
    copy(matrix_of(sums, gradient.rows, s_.width, s_.width_stride), gradient, scale);
  }

  void take_tile(Index thread, const Head& head, const QueryTile tile, const Packed& packed) const {
    const Matrix q = head.of(a_.q, tile.first, tile.rows);
    const Matrix dout = head.of(io_.dout, tile.first, tile.rows);
    float* p = p_and_ds_[thread];
    float* ds = p + tile_scores();

    // Q K^T and dO V^T, which become P and dS
    const Index width_words = words_in<Dot>(s_.width);
    const Index stride = s_.key_stride;
    multiply<Dot>(tile.rows, tile.padded_seen, width_words, q_.along(thread, q), packed.keys, {p, stride});
    multiply<Dot>(tile.rows, tile.padded_seen, width_words, dout_.along(thread, dout), packed.values, {ds, stride});
    for (Index i = 0; i < tile.rows; ++i)
      softmax_backward(head, tile.first + i, s_.keys, tile.seen, p + i * stride, ds + i * stride);
    const Matrix p_tile = matrix_of(p, tile.rows, tile.padded_seen, stride);
    const Matrix ds_tile = matrix_of(ds, tile.rows, tile.padded_seen, stride);

    // dQ = dS K
    const Left ds_rows = scores_.along(thread, ds_tile);
    const Target dq{.data = dq_[thread], .stride = s_.width_stride};
    multiply<Dot>(tile.rows, s_.width_stride, words_in<Dot>(tile.seen), ds_rows, packed.turned_keys, dq);

    // dK += dS^T Q;  dV += P^T dO
    add_to_keys(tile, scores_.turned(thread, ds_tile), q_.down(thread, q), dk(thread));
    add_to_keys(tile, scores_.turned(thread, p_tile), dout_.down(thread, dout), dv(thread));
    write(dq.data, head.of(io_.dq, tile.first, tile.rows), a_.scale * a_.keep_scale);
  }

  void add_to_keys(const QueryTile& tile, Left by_key, Right by_query, float* sums) const {
    const Target target{.data = sums, .stride = s_.width_stride, .add = true};
    multiply<Dot>(tile.seen, s_.width_stride, words_in<Dot>(tile.rows), by_key, by_query, target);
  }

  const Attention& a_;
  const Shape s_;
  const AttentionBackward& io_;
  const HeadOperand<Dot> keys_, values_, turned_keys_;
  const Buffer dk_and_dv_, p_and_ds_, dq_;
  const TileOperand<Dot> q_, dout_, scores_;
};

int threads_for_tasks(const Attention& a, Index tasks, int threads) {
  const Shape s(a);
  const Index work = a.batch * a.heads * (a.queries + kLanes) * s.keys * s.width / kLanes;
  return int(min(threads_for(work, threads), tasks));
}

template <class Dot>
void forward(const Attention& a, const Matrix& out, int threads) {
  const Index tiles = a.batch * a.heads * Forward<Dot>::tiles_per_head(a);
  threads = threads_for_tasks(a, tiles, threads);
  const Forward<Dot> work(a, out, threads);
  parallel(tiles, threads, [&](Index thread, Index begin, Index end) { work.take_tiles(thread, begin, end); });
}

template <class Dot>
void backward(const Attention& a, const AttentionBackward& io, int threads) {
  const Index heads = a.batch * a.heads;
  threads = threads_for_tasks(a, heads, threads);
  const Backward<Dot> work(a, io, threads);
  parallel(heads, threads, [&](Index thread, Index begin, Index end) {
    for (Index index = begin; index < end; ++index) work.take_head(thread, Head(a, index));
  });
}

bool is_in_bf16(const Attention& a) {
  return a.q.type == Type::bf16 && a.k.type == Type::bf16 && a.v.type == Type::bf16;
}

}  // namespace

void attention_forward(const Attention& a, Matrix out, int threads) {
  (is_in_bf16(a) ? forward<Bf16> : forward<F32>)(a, out, threads);
}

void attention_backward(const Attention& a, const AttentionBackward& io, int threads) {
  (is_in_bf16(a) ? backward<Bf16> : backward<F32>)(a, io, threads);
}

}  // namespace pyfact::PYFACT_LEVEL
