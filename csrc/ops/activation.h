// Each activation with its slope: one exponential serves both.
#pragma once

#include "isa/current.h"

namespace pyfact::PYFACT_LEVEL {

struct Activated {
  Vec value, slope;
};

PYFACT_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

// erf by Abramowitz and Stegun 7.1.26 (error 1.5e-7), whose exponential is also the normal density's.
PYFACT_INLINE Activated gelu(Vec x) {
  const Vec size = magnitude(x);
  const Vec t = 1.f / (1.f + (0.3275911f * 0.70710678f) * size), t2 = t * t;
  const Vec bell = exp2_negative(-0.72134752f * x * x);
  const Vec fit = 0.127414796f - t * 0.142248368f + t2 * (0.7107068705f - t * 0.7265760135f + t2 * 0.5307027145f);
  const Vec tail = bell * (t * fit), share = x > 0.f ? 1.f - tail : tail;
  return {x * share, share + 0.39894228f * x * bell};
}

// x sigmoid(u), given u and du/dx
PYFACT_INLINE Activated times_sigmoid(Vec x, Vec u, Vec u_slope) {
  const Vec small = exp2_negative(-kLog2E * magnitude(u)), upper = 1.f / (1.f + small), lower = small * upper;
  const Vec sigmoid = u > 0.f ? upper : lower;
  return {x * sigmoid, sigmoid + x * (upper * lower) * u_slope};
}

#define PYFACT_FORMULA(x) [](Vec x) __attribute__((always_inline))

// Calls body(formula), so that each activation gets a loop of its own.
template <class Body>
PYFACT_INLINE void with_activation(Activation kind, Body body) {
  switch (kind) {
    case Activation::none:
      return body(PYFACT_FORMULA(x) { return Activated{x, splat(1)}; });
    case Activation::relu:
      return body(PYFACT_FORMULA(x) { return Activated{x < 0.f ? Vec{} : x, x <= 0.f ? Vec{} : splat(1)}; });
    case Activation::gelu:
      return body(PYFACT_FORMULA(x) { return gelu(x); });
    case Activation::gelu_tanh:
      return body(PYFACT_FORMULA(x) {
        return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x), 1.59576912f + 0.214064449f * x * x);
      });
    case Activation::quick_gelu:
      return body(PYFACT_FORMULA(x) { return times_sigmoid(x, 1.702f * x, splat(1.702f)); });
    case Activation::silu:
      return body(PYFACT_FORMULA(x) { return times_sigmoid(x, x, splat(1)); });
  }
}

}  // namespace pyfact::PYFACT_LEVEL
