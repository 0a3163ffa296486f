// Frame-aware attention: each direction reads the frames once.
#include "parallel.h"

namespace pyfact::PYFACT_LEVEL {
namespace {

// Output sizes, in floats, that are written past the cache. Below, source and output fit in it together. Above, the
// allocator maps fresh pages, which the system has just zeroed into the cache.
constexpr Index kStreamFrom = 3 << 20, kStreamTo = 8 << 20;

bool is_real(const Pfa& p, Index frame) { return !p.mask || p.mask[frame]; }

const float* key_of(const Pfa& p, Index frame) {
  return p.keys ? p.keys + frame * p.key_width : p.frames + frame * p.tokens * p.width;
}

Index real_frames(const Pfa& p, Index clip) {
  Index count = 0;
  for (Index i = 0; i < p.count; ++i) count += is_real(p, clip * p.count + i);
  return count;
}

float dot(const float* a, const float* b, Index width) {
  Vec total = {};
  for_vectors(width, PYFACT_LANES_BODY(i, n) { total += load(a + i, n) * load(b + i, n); });
  return sum(total);
}

void add_scaled(float* target, const float* source, float factor, Index width) {
  for_vectors(width, PYFACT_LANES_BODY(i, n) { store(target + i, load(target + i, n) + factor * load(source + i, n), n); });
}

void weigh_clip(const Pfa& p, Index clip) {
  const Index first = clip * p.count, last = first + p.count;
  float top = -__builtin_inff(), total = 0;
  for (Index f = first; f < last; ++f) {
    if (!is_real(p, f)) continue;
    p.weights[f] = dot(key_of(p, f), p.text + clip * p.key_width, p.key_width) * p.inverse_temperature;
    if (p.weights[f] > top) top = p.weights[f];
  }
  for (Index f = first; f < last; ++f) total += p.weights[f] = is_real(p, f) ? __builtin_expf(p.weights[f] - top) : 0;
  const float factor = (p.mean ? real_frames(p, clip) : 1) / total;
  for (Index f = first; f < last; ++f)
    if (is_real(p, f)) p.weights[f] *= factor;
}

// Token `token` of the output, or of the frames' gradient. A masked frame is never read, so it may hold NaN.
void weigh_token(const Pfa& p, Index token, const float* source, float* target) {
  const Index frame = token / p.tokens, width = p.width;
  source += token * width;
  target += token * width;
  if (!is_real(p, frame)) {
    std::memset(target, 0, width * sizeof(float));
    return;
  }
  const float weight = token % p.tokens ? p.weights[frame] : 1;
  const Index size = p.batch * p.count * p.tokens * width;
  if (size >= kStreamFrom && size < kStreamTo && width % 16 == 0 && reinterpret_cast<std::uintptr_t>(target) % 64 == 0) {
    for (Index i = 0; i < width; i += kLanes) stream(target + i, load(source + i) * weight);
  } else {
    for_vectors(width, PYFACT_LANES_BODY(i, n) { store(target + i, load(source + i, n) * weight, n); });
  }
}

}  // namespace

void pfa_forward(const Pfa& p, float* out, int threads) {
  const Index tokens = p.batch * p.count * p.tokens;
  parallel(p.batch, threads_for(p.batch * p.count * p.key_width / 4, threads), [&](Index, Index begin, Index end) {
    for (Index clip = begin; clip < end; ++clip) weigh_clip(p, clip);
  });
  parallel(tokens, threads_for(tokens * p.width, threads), [&](Index, Index begin, Index end) {
    for (Index token = begin; token < end; ++token) weigh_token(p, token, p.frames, out);
    drain();
  });
}

void pfa_backward(const Pfa& p, const PfaBackward& io, int threads) {
  const Index tokens = p.batch * p.count * p.tokens;
  threads = threads_for(tokens * p.width, threads);
  const bool scores_matter = io.dtext || io.dkeys || (io.dframes && !p.keys);
  const Buffer partial(p.batch * p.count, threads);
  parallel(tokens, threads, [&](Index thread, Index begin, Index end) {
    for (Index token = begin; token < end; ++token) {
      const Index frame = token / p.tokens, at = token * p.width;
      if (scores_matter && is_real(p, frame) && token % p.tokens)
        partial[thread][frame] += dot(io.dout + at, p.frames + at, p.width);
      if (io.dframes) weigh_token(p, token, io.dout, io.dframes);
    }
    drain();
  });
  if (!scores_matter) return;

  if (io.dweights) add_scaled(partial[0], io.dweights, 1, p.batch * p.count);
  const float* dweights = partial.total();
  if (io.dtext) std::memset(io.dtext, 0, p.batch * p.key_width * sizeof(float));
  if (io.dkeys) std::memset(io.dkeys, 0, p.batch * p.count * p.key_width * sizeof(float));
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
        const float* text = p.text + clip * p.key_width;
        if (io.dtext) add_scaled(io.dtext + clip * p.key_width, key_of(p, f), dscore, p.key_width);
        if (io.dkeys) add_scaled(io.dkeys + f * p.key_width, text, dscore, p.key_width);
        if (io.dframes && !p.keys) add_scaled(io.dframes + f * p.tokens * p.width, text, dscore, p.width);
      }
    }
  });
}

}  // namespace pyfact::PYFACT_LEVEL
