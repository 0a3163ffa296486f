// A Dot is the arithmetic of a product. Its operands are 32-bit words, each of which holds neighbours along the sum.
// Words and sums lie in arrays of float, whatever their bits mean. `F32` shows what a Dot has.
#pragma once

#include "isa/parts/vectors.h"

namespace pyfact::PYFACT_LEVEL {

// Six rows of accumulators and the operands fill the registers: 32 of them at 16 lanes, else 16.
constexpr int kPanelVectors = kLanes == 16 ? 4 : 2;
constexpr Index kPanel = kPanelVectors * kLanes;

constexpr Index kMostProducts = 8;  // in one call of `multiply`

struct Left {
  const float* data;
  Index row_stride;
  Index inner_stride = 1;
};

// Read in whole vectors, in panels of kPanel columns. The default panel stride suits a row-major array.
struct Right {
  const float* data;
  Index inner_stride;
  Index panel_stride = kPanel;
};

struct Product {
  Left a;
  Right b;
  Index words;
};

struct Target {
  float* data;
  Index stride;
  bool add = false;
};

struct VectorTile;  // in gemm/tile.h, which shows what a register tile has

// A `Line` is a run of a Source's entries as they lie in memory: see gemm/dense.h.
struct F32 {
  static constexpr Type kType = Type::f32;   // of an entry
  static constexpr Index kEntries = 1;       // in a word
  static constexpr std::uint8_t kShift = 0;  // that an entry gains as it is read
  using Sums = Vec;
  using RegisterTile = VectorTile;

  static PYFACT_INLINE Sums multiply_add(Vec a, Vec b, Sums sums) { return sums + a * b; }

  // A vector of words, from the line's entry `first` on. Entries past `count` are zero.
  template <class Line>
  static PYFACT_INLINE Vec words_along(Line line, Index first, Index count) {
    return line.get(first, count);
  }

  // The line's entries from `first` on, each in the low bits of a lane of its own. Lanes past `count` are zero.
  template <class Line>
  static PYFACT_INLINE Bits entry_per_lane(Line line, Index first, Index count) {
    return (Bits)line.get(first, count);
  }
};

}  // namespace pyfact::PYFACT_LEVEL
