// A row's way into a product in int8: it is rotated, and rounded with a scale of its own.
#pragma once

#include "hadamard.h"
#include "matrix.h"

namespace pyfact::PYFACT_LEVEL {

constexpr float kLargestWhole = 127;
constexpr float kSmallestPeak = 1e-30f;  // gives a row of zeros a scale

// Returns the largest size. It is taken on the bits, by which a NaN is larger than any number.
PYFACT_INLINE float rotate_row(const Row source, Index width, const float* gain, float* rotated) {
  Ints peaks = {};
  const auto take_block = [&](Index first, Index count) __attribute__((always_inline)) {
    Vec block[kRotationVectors];
    PYFACT_EACH(i, kRotationVectors) {
      const Index lanes = min(count - i * kLanes, kLanes);
      block[i] = lanes > 0 ? source.get(first + i * kLanes, lanes) : Vec{};
    }
    rotate(block);
    PYFACT_EACH(i, kRotationVectors) {
      if (gain) block[i] *= load(gain + first + i * kLanes);
      store(rotated + first + i * kLanes, block[i]);
      const Ints sizes = (Ints)block[i] & 0x7fffffff;
      peaks = sizes > peaks ? sizes : peaks;
    }
  };
  const Index whole = width / kRotation * kRotation;
  for (Index first = 0; first < whole; first += kRotation) take_block(first, kRotation);
  if (whole < width) take_block(whole, width - whole);
  PYFACT_EACH(round, kHalvings) {
    const Ints lower = (Ints)zip<false>((Vec)peaks, (Vec)peaks);
    const Ints upper = (Ints)zip<true>((Vec)peaks, (Vec)peaks);
    peaks = lower > upper ? lower : upper;
  }
  return ((Vec)peaks)[0];
}

// `source` is a whole row of the wide array. A row with a NaN or an infinity gets a scale that is one.
inline void round_row(const Rounding& r, Index row, const Row source, float* scratch) {
  const float peak = rotate_row(source.from(r.column), r.width, r.gain, scratch) / kRotationGain;
  const float scale = (peak < kSmallestPeak ? kSmallestPeak : peak) / kLargestWhole;
  const float inverse = 1 / (scale * kRotationGain);
  char* const values = row_of(r.values, row).data;
  const Index count = r.values.columns;
  for (Index i = 0; i < count; i += kLanes) store_bytes(values + i, to_int8(load(scratch + i) * inverse), kLanes);
  r.scales[row] = scale;
}

}  // namespace pyfact::PYFACT_LEVEL
