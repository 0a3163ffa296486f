// A `Prologue` on one row, and its gradient.
#pragma once

#include "matrix.h"
#include "ops/activation.h"

namespace pyfact::PYFACT_LEVEL {

inline Index output_width(const Prologue& p) { return p.gated ? p.x.columns / 2 : p.x.columns; }
inline bool is_identity(const Prologue& p) { return !p.gamma.data && p.activation == Activation::none; }

inline void measure_row(const Prologue& p, Index row) {
  const Row x = row_of(p.x, row);
  const Index width = p.x.columns;
  Vec total = {}, squares = {};
  if (!p.rms) for_vectors(width, PYFACT_LANES_BODY(i, n) { total += x.get(i, n); });
  const float mean = sum(total) / width;
  for_vectors(width, PYFACT_LANES_BODY(i, n) {
    const Vec centred = first_lanes(x.get(i, n) - mean, n);
    squares += centred * centred;
  });
  p.stats[2 * row] = mean;
  p.stats[2 * row + 1] = 1 / __builtin_sqrtf(sum(squares) / width + p.eps);
}

// A norm's row must have been measured.
inline void apply_prologue(const Prologue& p, Index row, const Row z) {
  const Index width = output_width(p);
  const Row x = row_of(p.x, row), gamma = row_of(p.gamma, 0), beta = row_of(p.beta, 0);
  if (gamma) {
    const float mean = p.stats[2 * row], rstd = p.stats[2 * row + 1];
    return for_vectors(width, PYFACT_LANES_BODY(i, n) {
      const Vec scaled = (x.get(i, n) - mean) * rstd * gamma.get(i, n);
      z.set(i, beta ? scaled + beta.get(i, n) : scaled, n);
    });
  }
  const bool gated = p.gated;
  with_activation(p.activation, [=](auto activate) {
    for_vectors(width, PYFACT_LANES_BODY(i, n) {
      const Vec value = activate(x.get(i, n)).value;
      z.set(i, gated ? value * x.get(width + i, n) : value, n);
    });
  });
}

// dx = addend + the gradient through the prologue. dx may be dz itself. It recomputes z on the way, if that is present.
inline void prologue_backward(const Prologue& p, Index row, const Row dz, const Row addend, const Row dx, const Row z) {
  const Index width = output_width(p);
  const Row x = row_of(p.x, row), gamma = row_of(p.gamma, 0);
  const auto emit = [=](Index i, Vec v, Index n) __attribute__((always_inline)) {
    dx.set(i, addend ? v + addend.get(i, n) : v, n);
  };
  if (gamma) {
    if (z) apply_prologue(p, row, z);
    const float mean = p.stats[2 * row], rstd = p.stats[2 * row + 1];
    Vec plain = {}, weighted = {};
    for_vectors(width, PYFACT_LANES_BODY(i, n) {
      const Vec g = dz.get(i, n) * gamma.get(i, n);
      plain += g;
      weighted += g * (x.get(i, n) - mean);
    });
    const float shift = p.rms ? 0 : sum(plain) / width, tilt = sum(weighted) / width * rstd * rstd;
    return for_vectors(width, PYFACT_LANES_BODY(i, n) {
      emit(i, (dz.get(i, n) * gamma.get(i, n) - shift - (x.get(i, n) - mean) * tilt) * rstd, n);
    });
  }
  const bool gated = p.gated;
  with_activation(p.activation, [=](auto activate) {
    for_vectors(width, PYFACT_LANES_BODY(i, n) {
      const Activated a = activate(x.get(i, n));
      const Vec g = dz.get(i, n), other = gated ? x.get(width + i, n) : splat(1);
      if (z) z.set(i, gated ? a.value * other : a.value, n);
      emit(i, gated ? g * other * a.slope : g * a.slope, n);
      if (gated) emit(width + i, g * a.value, n);
    });
  });
}

}  // namespace pyfact::PYFACT_LEVEL
