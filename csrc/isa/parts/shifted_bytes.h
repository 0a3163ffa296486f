// What the Dots on bytes share. Their instructions take one side unsigned, so a right operand gains 128 as it is read.
// A left one is read in place.
#pragma once

#include "isa/parts/dot.h"

namespace pyfact::PYFACT_LEVEL {

struct ShiftedBytes {
  static constexpr Type kType = Type::i8;
  static constexpr Index kEntries = 4;
  static constexpr std::uint8_t kShift = 128;
  using Sums = Ints;
  using RegisterTile = VectorTile;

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
