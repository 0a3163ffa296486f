// Each direction is one pass over the rows, in fp32. A head is rounded once, after its norm and its rotation.
#include "ops/rotary.h"

#include "matrix.h"
#include "parallel.h"

namespace pyfact::PYFACT_LEVEL {
namespace {

// One token's rotation, or its transpose, as y = straight * x + crossed * (x's partner).
class Rotation {
 public:
  Rotation(const Rotary& r, Index width, bool is_transposed, float* room)
      : r_(r), width_(width), half_(r.cos.columns / 2), is_transposed_(is_transposed), room_(room) {}

  static Index room_for(const Rotary& r) { return 2 * r.cos.columns; }

  void turn_to(Index row) const {
    if (!half_) return;
    const Row sin = row_of(r_.sin, row % r_.sin.rows);
    copy_row(row_of(r_.cos, row % r_.cos.rows), 2 * half_, row_of(straight()));
    if (r_.interleaved) {
      for_vectors(2 * half_, PYFACT_LANES_BODY(i, n) {
        const Vec signed_sin = (lane_numbers() & 1) ? sin.get(i, n) : -sin.get(i, n);
        store(crossed() + i, is_transposed_ ? swap_neighbours(signed_sin) : signed_sin, n);
      });
    } else {
      copy_row(sin, half_, row_of(crossed() + (is_transposed_ ? half_ : 0)), -1);
      copy_row(sin.from(half_), half_, row_of(crossed() + (is_transposed_ ? 0 : half_)));
    }
  }

  PYFACT_INLINE void apply(const Row x, const Row y) const {
    const Index half = half_;
    const float* own = straight();
    const float* other = crossed();
    if (r_.interleaved) {
      for_vectors(2 * half, PYFACT_LANES_BODY(i, n) {
        const Vec pairs = x.get(i, n);
        y.set(i, pairs * load(own + i, n) + swap_neighbours(pairs) * load(other + i, n), n);
      });
    } else {
      for_vectors(half, PYFACT_LANES_BODY(i, n) {
        const Vec first = x.get(i, n);
        const Vec second = x.get(half + i, n);
        y.set(i, first * load(own + i, n) + second * load(other + i, n), n);
        y.set(half + i, second * load(own + half + i, n) + first * load(other + half + i, n), n);
      });
    }
    if (2 * half < width_) copy_row(x.from(2 * half), width_ - 2 * half, y.from(2 * half));
  }

 private:
  static PYFACT_INLINE Vec swap_neighbours(Vec v) {
    using Pairs = std::uint64_t __attribute__((vector_size(sizeof(Vec))));
    return (Vec)((Pairs)v << 32 | (Pairs)v >> 32);
  }

  float* straight() const { return room_; }
  float* crossed() const { return room_ + 2 * half_; }

  const Rotary& r_;
  const Index width_, half_;
  const bool is_transposed_;
  float* const room_;
};

float reciprocal_rms(const Row x, Index width, float eps) {
  Vec squares = {};
  for_vectors(width, PYFACT_LANES_BODY(i, n) { squares += x.get(i, n) * x.get(i, n); });
  return 1 / __builtin_sqrtf(sum(squares) / width + eps);
}

void normalize(const HeadNorm& norm, const Row x, Index width, float* y) {
  const Row weight = row_of(norm.weight, 0);
  const float reciprocal = reciprocal_rms(x, width, norm.eps);
  for_vectors(width, PYFACT_LANES_BODY(i, n) { store(y + i, x.get(i, n) * reciprocal * weight.get(i, n), n); });
}

// With u = x / rms and du = dy * weight, dx = (du - u mean(du u)) / rms.
void normalize_backward(const HeadNorm& norm, const Row x, Index width, const float* dy, const Row dx) {
  const Row weight = row_of(norm.weight, 0);
  const float reciprocal = reciprocal_rms(x, width, norm.eps);
  Vec along = {};
  for_vectors(width, PYFACT_LANES_BODY(i, n) { along += load(dy + i, n) * weight.get(i, n) * x.get(i, n); });
  const float mean = sum(along) * reciprocal / width;
  for_vectors(width, PYFACT_LANES_BODY(i, n) {
    dx.set(i, (load(dy + i, n) * weight.get(i, n) - x.get(i, n) * reciprocal * mean) * reciprocal, n);
  });
}

// One token's head of q or of k.
struct Head {
  Index row, column, width;
  const HeadNorm& norm;
  float* room;  // for its entries

  Row of(const Matrix& m) const { return row_of(m, row, column); }
};

// Copies v, and calls step(rotation, head) for each head of q and k.
template <class Step>
void for_heads(const Rotary& r, const Matrix& from, const Matrix& to, bool is_transposed, int threads, Step step) {
  const Index width = to.columns / (r.heads + 2 * r.key_heads);
  const Index values = (r.heads + r.key_heads) * width;
  threads = threads_for(to.rows * to.columns, threads);
  const Buffer tables(Rotation::room_for(r), threads);
  const Buffer heads(width, threads);
  parallel(to.rows, threads, [&](Index thread, Index begin, Index end) {
    const Rotation rotation(r, width, is_transposed, tables[thread]);
    for (Index row = begin; row < end; ++row) {
      rotation.turn_to(row);
      for (Index head = 0; head < r.heads + r.key_heads; ++head)
        step(rotation, Head{row, head * width, width, head < r.heads ? r.q_norm : r.k_norm, heads[thread]});
      copy_row(row_of(from, row, values), to.columns - values, row_of(to, row, values));
    }
  });
}

}  // namespace

void rotary_forward(const Rotary& r, Matrix out, int threads) {
  for_heads(r, r.qkv, out, false, threads, [&](const Rotation& rotation, const Head& head) {
    if (!head.norm.weight.data) return rotation.apply(head.of(r.qkv), head.of(out));
    normalize(head.norm, head.of(r.qkv), head.width, head.room);
    rotation.apply(row_of(head.room), head.of(out));
  });
}

void rotary_backward(const Rotary& r, Matrix dout, Matrix dqkv, int threads) {
  for_heads(r, dout, dqkv, true, threads, [&](const Rotation& rotation, const Head& head) {
    if (!head.norm.weight.data) return rotation.apply(head.of(dout), head.of(dqkv));
    rotation.apply(head.of(dout), row_of(head.room));
    normalize_backward(head.norm, head.of(r.qkv), head.width, head.room, head.of(dqkv));
  });
}

}  // namespace pyfact::PYFACT_LEVEL
