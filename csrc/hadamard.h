// The rotation on either side of a product in int8: see pyfact/weights/rotated.py.
#pragma once

#include "isa/current.h"

namespace pyfact::PYFACT_LEVEL {

constexpr int kRotationVectors = kRotation / kLanes;
constexpr float kRotationGain = 8;  // of `rotate`, which its callers take out through a scale

template <int Distance>
PYFACT_INLINE Vec butterfly_lanes(Vec v) {
  const Vec sign = (lane_numbers() & Distance) != 0 ? splat(-1) : splat(1);
  return v * sign + partners<Distance>(v);
}

// Every level adds in the same order, and so gives the same bits.
PYFACT_INLINE void rotate(Vec (&block)[kRotationVectors]) {
  PYFACT_EACH(i, kRotationVectors) {
    block[i] = butterfly_lanes<2>(butterfly_lanes<1>(block[i]));
    if constexpr (kLanes > 4) block[i] = butterfly_lanes<4 % kLanes>(block[i]);
    if constexpr (kLanes > 8) block[i] = butterfly_lanes<8 % kLanes>(block[i]);
  }
  PYFACT_EACH(round, 6 - kHalvings) PYFACT_EACH(i, kRotationVectors) {
    const int partner = i ^ 1 << round;
    if (partner < i) continue;
    const Vec difference = block[i] - block[partner];
    block[i] += block[partner];
    block[partner] = difference;
  }
}

}  // namespace pyfact::PYFACT_LEVEL
