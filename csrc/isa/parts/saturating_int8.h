// Exact sums from AVX2's product of bytes, which adds each pair in 16 bits and saturates.
// A right entry is at most 255, so a pair is safe if its two left entries add up to no more than 128 in size.
// In a rotated row, all but one or two pairs in a hundred do. The others give up an entry, which is multiplied apart.
#pragma once

#include "isa/parts/shifted_bytes.h"

namespace pyfact::PYFACT_LEVEL {

constexpr std::uint32_t kFirstOfEachPair = 0x00ff00ff;

// For left words whose pairs are all safe.
struct SafePairs : ShiftedBytes {
  // Written out, so that the ones stay in memory: the tile needs all 16 registers.
  static PYFACT_INLINE Sums multiply_add(Vec a, Vec b, Sums sums) {
    static const Shorts ones = Shorts{} + 1;
    Ints products;
    asm("vpmaddubsw %2, %3, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+x"(sums), "=&x"(products)
        : "x"(a), "x"(b), "m"(ones));
    return sums;
  }
};

// Some left rows, without the first entry of each pair that is not safe.
class SafeStrip {
 public:
  static constexpr Index kRows = 6;
  static constexpr Index kMostWords = 1024;

  SafeStrip(Index rows, Index words, Left whole) : rows_(rows), words_(words), whole_(whole) {
    for (Index row = 0; row < rows; ++row)
      for (Index first = 0; first < words; first += kMarks) marks_[row][first / kMarks] = copy_run(row, first);
  }

  Left left() const { return {.data = safe_[0], .row_stride = kStride}; }

  // c gains the products of the entries that were left out. Its columns come in whole panels.
  void add_the_rest(Index columns, Right b, Target c) const {
    for (Index row = 0; row < rows_; ++row)
      for (Index first = 0; first < words_; first += kMarks)
        for (std::uint64_t marks = marks_[row][first / kMarks]; marks; marks &= marks - 1) {
          const Index word = first + __builtin_ctzll(marks);
          const Bits rest = everywhere(whole_.data + row * whole_.row_stride + word) ^ everywhere(safe_[row] + word);
          add_word((Vec)rest, b.data + word * b.inner_stride, b.panel_stride, columns, c.data + row * c.stride);
        }
  }

 private:
  static constexpr Index kMarks = 64;                // words in a run
  static constexpr Index kStride = kMostWords + 16;  // out of the cache's conflicts

  // Returns a bit for each word that has lost an entry.
  PYFACT_INLINE std::uint64_t copy_run(Index row, Index first) {
    std::uint64_t marks = 0;
    const Index count = min(kMarks, words_ - first);
    for (Index at = 0; at < count; at += kLanes) {
      const Bits words = (Bits)load(whole_.data + row * whole_.row_stride + first + at, count - at);
      const __m256i pair_sums = _mm256_maddubs_epi16(_mm256_set1_epi8(1), (__m256i)words);
      const Bits is_unsafe = (Bits)((Shorts)_mm256_abs_epi16(pair_sums) > 128);
      store(safe_[row] + first + at, (Vec)(words & ~(is_unsafe & kFirstOfEachPair)));
      marks |= std::uint64_t(_mm256_movemask_ps((Vec)(is_unsafe != 0))) << at;
    }
    return marks;
  }

  static PYFACT_INLINE Bits everywhere(const float* word) {
    return load_bytes<std::uint32_t>(word, sizeof(float)) + Bits{};
  }

  static PYFACT_INLINE void add_word(Vec left, const float* right, Index panel_stride, Index columns, float* sums) {
    for (Index column = 0; column < columns; column += kPanel, right += panel_stride)
      PYFACT_EACH(j, kPanelVectors) {
        float* at = sums + column + j * kLanes;
        store(at, (Vec)SafePairs::multiply_add(left, load(right + j * kLanes), (Ints)load(at)));
      }
  }

  const Index rows_;
  const Index words_;
  const Left whole_;
  alignas(64) float safe_[kRows][kStride];
  std::uint64_t marks_[kRows][kMostWords / kMarks];
};

struct SplittingTile {
  static constexpr Index kRows = SafeStrip::kRows;
  static constexpr Index kStepWords = 1;
  static constexpr bool kTakesAnyStrides = false;
  static constexpr bool kOutrunsPacking = false;

  template <class Dot>
  static void multiply(Index rows, Index columns, const Product* products, Index count, Target c) {
    for (Index i = 0; i < count; ++i)
      for (Index first = 0; first < products[i].words; first += SafeStrip::kMostWords) {
        auto [a, b, words] = products[i];
        a.data += first;
        b.data += first * b.inner_stride;
        multiply_slice<typename Dot::Safe>(rows, columns, min(SafeStrip::kMostWords, words - first), a, b, c);
        c.add = true;
      }
  }

 private:
  template <class Safe>
  static void multiply_slice(Index rows, Index columns, Index words, Left a, Right b, Target c) {
    for (Index row = 0; row < rows; row += kRows, a.data += kRows * a.row_stride, c.data += kRows * c.stride) {
      const Index height = min(kRows, rows - row);
      const SafeStrip strip(height, words, a);
      const Product product{.a = strip.left(), .b = b, .words = words};
      Safe::RegisterTile::template multiply<Safe>(height, columns, &product, 1, c);
      strip.add_the_rest(columns, b, c);
    }
  }
};

struct Int8 : ShiftedBytes {
  using RegisterTile = SplittingTile;
  using Safe = SafePairs;

  // For a few rows. One entry of a pair alone is always safe.
  static PYFACT_INLINE Sums multiply_add(Vec a, Vec b, Sums sums) {
    sums = Safe::multiply_add((Vec)((Bits)a & kFirstOfEachPair), b, sums);
    return Safe::multiply_add((Vec)((Bits)a & ~kFirstOfEachPair), b, sums);
  }
};

}  // namespace pyfact::PYFACT_LEVEL
