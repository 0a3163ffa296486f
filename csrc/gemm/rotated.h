// The Source for a weight that was rotated and rounded to int8. Its rows and columns are padded to whole rotations.
#pragma once

#include "gemm/dense.h"
#include "hadamard.h"

namespace pyfact::PYFACT_LEVEL {

// What the Dot's shift of the right operand has added to each of a row's sums.
PYFACT_INLINE std::uint32_t shift_of_row(const Matrix& left, Index row) {
  if constexpr (Int8::kShift == 0) return 0;
  const Vec shifts = (Vec)(Bits{} + Int8::kShift * 0x01010101u);
  const char* entries = row_of(left, row).data;
  constexpr Index kChains = 4;  // one would wait on the product's latency
  Ints sums[kChains] = {};
  for (Index first = 0; first < left.columns; first += kChains * sizeof(Vec))
    PYFACT_EACH(i, kChains) {
      const Index at = first + i * sizeof(Vec);
      if (at < left.columns) sums[i] = Int8::multiply_add(load_bytes<Vec>(entries + at, sizeof(Vec)), shifts, sums[i]);
    }
  Bits total = {};
  PYFACT_EACH(i, kChains) total += (Bits)sums[i];
  PYFACT_EACH(round, kHalvings) total = fold(total, total);
  return total[0];
}

// The lanes of v, which stands at `column`, that lie within `wanted`. `target` starts at the first wanted column.
inline void put_some_lanes(Vec v, Index column, Range wanted, float* target, bool add) {
  for (Index at = max(column, wanted.begin); at < min(column + kLanes, wanted.end); ++at) {
    float& sum = target[at - wanted.begin];
    sum = add ? sum + v[at - column] : v[at - column];
  }
}

struct Rotated : Dense {
  static constexpr Index kColumnStep = kRotation;

  // sums = (whole * column scale * row scale) H. A shifted sum may have wrapped around; the true one fits.
  static void to_floats(const Term& term, Range rows, Range columns, Target whole, Target sums) {
    const Range covered = in_whole_steps(columns, kRotation);
    const float* column_scales = term.b.scales;
    for (Index row = rows.begin; row < rows.end; ++row, whole.data += whole.stride, sums.data += sums.stride) {
      const std::uint32_t shift = shift_of_row(term.a, row);
      const float row_scale = term.row_scales[row] / kRotationGain;
      if (!sums.add) store(sums.data + sums.stride - kLanes, Vec{});  // later terms add to whole vectors
      for (Index first = covered.begin; first < covered.end; first += kRotation) {
        Vec block[kRotationVectors];
        PYFACT_EACH(i, kRotationVectors) {
          const Index column = first + i * kLanes;
          block[i] = __builtin_convertvector((Ints)((Bits)load(whole.data + column - covered.begin) - shift), Vec);
          if (column_scales) block[i] *= load(column_scales + column);
          block[i] *= row_scale;
        }
        rotate(block);
        if (first < columns.begin || first + kRotation > columns.end) {
          PYFACT_EACH(i, kRotationVectors) put_some_lanes(block[i], first + i * kLanes, columns, sums.data, sums.add);
          continue;
        }
        float* out = sums.data + first - columns.begin;
        PYFACT_EACH(i, kRotationVectors) {
          store(out + i * kLanes, sums.add ? block[i] + load(out + i * kLanes) : block[i]);
        }
      }
    }
  }
};

}  // namespace pyfact::PYFACT_LEVEL
