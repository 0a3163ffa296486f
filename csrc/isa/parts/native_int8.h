// AVX-512 VNNI's product of bytes.
#pragma once

#include "isa/parts/avx512_vectors.h"
#include "isa/parts/dot.h"

namespace pyfact::PYFACT_LEVEL {

// The instruction takes one side unsigned, so a right operand gains 128 as it is read. A left one is read in place.
struct VectorInt8 {
  static constexpr Type kType = Type::i8;
  static constexpr Index kEntries = 4;
  static constexpr std::uint8_t kShift = 128;
  using Sums = Ints;
  using RegisterTile = VectorTile;

  // Around the intrinsic, GCC copies each sum to another register and back.
  static PYFACT_INLINE Sums multiply_add(Vec a, Vec b, Sums sums) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(b), "v"(a));
    return sums;
  }

  template <class Line>
  static PYFACT_INLINE Vec words_along(Line line, Index first, Index count) {
    return (Vec)(load_bytes<Bits>(line.data + first, count) ^ kShift * 0x01010101u);
  }

  template <class Line>
  static PYFACT_INLINE Bits entry_per_lane(Line line, Index first, Index count) {
    return widen(load_bytes<Bytes>(line.data + first, count) ^ kShift);
  }
};

}  // namespace pyfact::PYFACT_LEVEL
