// Frame-aware attention: each direction reads the frames once.
#include "ops/pfa.h"

#include "matrix.h"
#include "parallel.h"

namespace pyfact::PYFACT_LEVEL {
namespace {

// Output sizes, in floats, that are written past the cache. Below, source and output fit in it together. Above, the
// allocator maps fresh pages, which the system has just zeroed into the cache.
constexpr Index kStreamFrom = 3 << 20, kStreamTo = 8 << 20;

bool is_real(const Pfa& p, Index frame) { return !p.mask.data || p.mask.data[frame]; }

Index real_frames(const Pfa& p, Index clip) {
  Index count = 0;
  for (Index i = 0; i < p.count; ++i) count += is_real(p, clip * p.count + i);
  return count;
}

float dot(Row a, Row b, Index width) {
  Vec total = {};
  for_vectors(width, PYFACT_LANES_BODY(i, n) { total += a.get(i, n) * b.get(i, n); });
  return sum(total);
}

void add_scaled(Row target, Row source, float factor, Index width) {
  for_vectors(width, PYFACT_LANES_BODY(i, n) { target.set(i, target.get(i, n) + factor * source.get(i, n), n); });
}

void weigh_clip(const Pfa& p, Index clip) {
  const Index first = clip * p.count, last = first + p.count;
  float top = -kInfinity, total = 0;
  for (Index f = first; f < last; ++f) {
    if (!is_real(p, f)) continue;
    p.weights[f] = dot(row_of(p.keys, f), row_of(p.text, clip), p.text.columns) * p.inverse_temperature;
    if (p.weights[f] > top) top = p.weights[f];
  }
  for (Index f = first; f < last; ++f) total += p.weights[f] = is_real(p, f) ? __builtin_expf(p.weights[f] - top) : 0;
  const float factor = (p.mean ? real_frames(p, clip) : 1) / total;
  for (Index f = first; f < last; ++f)
    if (is_real(p, f)) p.weights[f] *= factor;
}

// Token `token` of the output, or of the frames' gradient. A masked frame is never read, so it may hold NaN.
void weigh_token(const Pfa& p, Index token, const Matrix& sources, const Matrix& targets) {
  const Index frame = token / p.tokens, width = sources.columns, size = sources.rows * width;
  if (!is_real(p, frame)) return clear(part_of(targets, token, 1, 0, width));
  const Row source = row_of(sources, token), target = row_of(targets, token);
  const float weight = token % p.tokens ? p.weights[frame] : 1;
  const bool aligned = target.type == Type::f32 && width % 16 == 0 && reinterpret_cast<std::uintptr_t>(target.data) % 64 == 0;
  if (!aligned || size < kStreamFrom || size >= kStreamTo) return copy_row(source, width, target, weight);
  for (Index i = 0; i < width; i += kLanes) stream(reinterpret_cast<float*>(target.data) + i, source.get(i) * weight);
}

}  // namespace

void pfa_forward(const Pfa& p, Matrix out, int threads) {
  parallel(p.batch, threads_for(p.keys.rows * p.keys.columns / 4, threads), [&](Index, Index begin, Index end) {
    for (Index clip = begin; clip < end; ++clip) weigh_clip(p, clip);
  });
  parallel(out.rows, threads_for(out.rows * out.columns, threads), [&](Index, Index begin, Index end) {
    for (Index token = begin; token < end; ++token) weigh_token(p, token, p.frames, out);
    drain();
  });
}

void pfa_backward(const Pfa& p, const PfaBackward& io, int threads) {
  const Index width = p.frames.columns, key_width = p.text.columns;
  threads = threads_for(p.frames.rows * width, threads);
  const bool scores_matter = io.dtext || io.dkeys.data;
  const ZeroedBuffer partial(p.batch * p.count, threads);
  parallel(p.frames.rows, threads, [&](Index thread, Index begin, Index end) {
    for (Index token = begin; token < end; ++token) {
      const Index frame = token / p.tokens;
      if (scores_matter && is_real(p, frame) && token % p.tokens)
        partial[thread][frame] += dot(row_of(io.dout, token), row_of(p.frames, token), width);
      if (io.dframes.data) weigh_token(p, token, io.dout, io.dframes);
    }
    drain();
  });
  if (!scores_matter) return;

  if (io.dweights) add_scaled(row_of(partial[0]), row_of(io.dweights), 1, p.batch * p.count);
  const float* dweights = partial.total();
  if (io.dtext) std::memset(io.dtext, 0, p.batch * key_width * sizeof(float));
  parallel(p.batch, threads, [&](Index, Index begin, Index end) {
    for (Index clip = begin; clip < end; ++clip) {
      const Index first = clip * p.count, last = first + p.count;
      double expected = 0, mass = 0;
      for (Index f = first; f < last; ++f) {
        if (!is_real(p, f)) continue;
        expected += double(p.weights[f]) * dweights[f];
        mass += p.weights[f];
      }
      for (Index f = first; f < last; ++f) {
        if (!is_real(p, f)) continue;
        // dscore = A (dA - the softmax's mean of dA) / temperature
        const float dscore = p.weights[f] * (dweights[f] - expected / mass) * p.inverse_temperature;
        if (io.dtext) add_scaled(row_of(io.dtext + clip * key_width), row_of(p.keys, f), dscore, key_width);
        if (io.dkeys.data) add_scaled(row_of(io.dkeys, f), row_of(p.text, clip), dscore, key_width);
      }
    }
  });
}

}  // namespace pyfact::PYFACT_LEVEL
