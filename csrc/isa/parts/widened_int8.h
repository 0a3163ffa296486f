// int8 on a CPU that has no exact instruction for it. The level gives `multiply_pairs`.
#pragma once

#include "isa/parts/dot.h"

namespace pyfact::PYFACT_LEVEL {

// Both operands are widened to 16 bits as they are packed.
struct Int8 {
  static constexpr Type kType = Type::i16;
  static constexpr Index kEntries = 2;
  static constexpr std::uint8_t kShift = 0;
  using Sums = Ints;
  using RegisterTile = VectorTile;

  static PYFACT_INLINE Sums multiply_add(Vec a, Vec b, Sums sums) {
    return sums + multiply_pairs((Shorts)a, (Shorts)b);
  }

  template <class Line>
  static PYFACT_INLINE Vec words_along(Line line, Index first, Index count) {
    using Narrow = std::int8_t __attribute__((vector_size(2 * kLanes)));
    return (Vec) __builtin_convertvector(load_bytes<Narrow>(line.data + first, count), Shorts);
  }

  template <class Line>
  static PYFACT_INLINE Bits entry_per_lane(Line line, Index first, Index count) {
    const Shorts in_high_byte = (Shorts)(widen(load_bytes<Bytes>(line.data + first, count)) << 8);
    return (Bits)(in_high_byte >> 8);
  }
};

}  // namespace pyfact::PYFACT_LEVEL
