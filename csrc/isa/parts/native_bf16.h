// AVX-512's instructions for bf16.
#pragma once

#include "isa/parts/avx512_vectors.h"
#include "isa/parts/dot.h"

namespace pyfact::PYFACT_LEVEL {

PYFACT_INLINE Halves to_bf16(Vec v) { return (Halves)_mm512_cvtneps_pbh(v); }

struct VectorBf16 {
  static constexpr Type kType = Type::bf16;
  static constexpr Index kEntries = 2;
  static constexpr std::uint8_t kShift = 0;
  using Sums = Vec;
  using RegisterTile = VectorTile;

  static PYFACT_INLINE Sums multiply_add(Vec a, Vec b, Sums sums) {
    return _mm512_dpbf16_ps(sums, (__m512bh)b, (__m512bh)a);
  }

  template <class Line>
  static PYFACT_INLINE Vec words_along(Line line, Index first, Index count) {
    if (line.type == kType) return load_bytes<Vec>(line.data + 2 * first, 2 * count);
    const Vec lower = line.get(first, count);
    const Vec upper = count > kLanes ? line.get(first + kLanes, count - kLanes) : Vec{};
    return (Vec)_mm512_cvtne2ps_pbh(upper, lower);
  }

  template <class Line>
  static PYFACT_INLINE Bits entry_per_lane(Line line, Index first, Index count) {
    const bool is_own = line.type == kType;
    return widen(is_own ? load_bytes<Halves>(line.data + 2 * first, 2 * count) : to_bf16(line.get(first, count)));
  }
};

}  // namespace pyfact::PYFACT_LEVEL
