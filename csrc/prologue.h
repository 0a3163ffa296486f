// LayerNorm and GELU on one row, with their gradients.
#pragma once

#include "simd.h"

namespace pyfact::PYFACT_LEVEL {

inline void row_statistics(const float* x, Index width, float eps, float* stats) {
  Vec total = {}, squares = {};
  for_vectors(width, PYFACT_LANES_BODY(i, n) { total += load(x + i, n); });
  float mean = sum(total) / width;
  for_vectors(width, PYFACT_LANES_BODY(i, n) {
    Vec centred = first_lanes(load(x + i, n) - mean, n);
    squares += centred * centred;
  });
  stats[0] = mean;
  stats[1] = 1 / __builtin_sqrtf(sum(squares) / width + eps);
}

inline void normalize(const float* x, Index width, const float* stats, const float* gamma, const float* beta,
                      float* z) {
  float mean = stats[0], rstd = stats[1];
  for_vectors(width, PYFACT_LANES_BODY(i, n) {
    store(z + i, (load(x + i, n) - mean) * rstd * load(gamma + i, n) + load(beta + i, n), n);
  });
}

// Turns the gradient of LayerNorm's output into that of its input, in place.
inline void normalize_backward(const float* x, Index width, const float* stats, const float* gamma, float* grad) {
  float mean = stats[0], rstd = stats[1];
  Vec plain = {}, weighted = {};
  for_vectors(width, PYFACT_LANES_BODY(i, n) {
    Vec g = load(grad + i, n) * load(gamma + i, n);
    plain += g;
    weighted += g * (load(x + i, n) - mean);
  });
  float shift = sum(plain) / width, tilt = sum(weighted) / width * rstd * rstd;
  for_vectors(width, PYFACT_LANES_BODY(i, n) {
    store(grad + i, (load(grad + i, n) * load(gamma + i, n) - shift - (load(x + i, n) - mean) * tilt) * rstd, n);
  });
}

inline void apply_gelu(const float* x, Index width, float* z) {
  for_vectors(width, PYFACT_LANES_BODY(i, n) { store(z + i, gelu(load(x + i, n)).value, n); });
}

// Recomputes z and, if there is a gradient, takes it through the GELU in place: one exponential serves both.
inline void gelu_backward(const float* x, Index width, float* z, float* grad) {
  for_vectors(width, PYFACT_LANES_BODY(i, n) {
    Gelu g = gelu(load(x + i, n));
    store(z + i, g.value, n);
    if (grad) store(grad + i, load(grad + i, n) * g.slope, n);
  });
}

}  // namespace pyfact::PYFACT_LEVEL
