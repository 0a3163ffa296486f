// A product too short to repay packing its weight. Each sum is taken along the weight's lines as they lie in memory.
#pragma once

#include "gemm/pack.h"

namespace pyfact::PYFACT_LEVEL {

// out[j] gains the sum of the lanes of vector j, in their type. The vectors are folded together, which saves shuffles.
template <class Sums, int Width>
PYFACT_INLINE void add_lanes(Sums (&vectors)[Width], float* out) {
  PYFACT_EACH(round, kHalvings) {
    const int half = Width / 2 >> round;
    if (half == 0) vectors[0] = fold(vectors[0], vectors[0]);
    PYFACT_EACH(j, half) vectors[j] = fold(vectors[j], vectors[j + half]);
  }
  PYFACT_EACH(j, Width) {
    auto total = vectors[0][j * kLanes / Width];
    total += load_bytes<decltype(total)>(out + j, sizeof total);
    store_bytes(out + j, total, sizeof total);
  }
}

// out[Height, Width] += a b^T, for the outer indices of b from `outer` on.
template <class Dot, int Height, int Width, class Source>
PYFACT_INLINE void add_inner_products(Left a, const Source& b, Index outer, float* out, Index stride) {
  using Sums = typename Dot::Sums;
  constexpr Index kStepEntries = kLanes * Dot::kEntries;
  Sums sums[Height][Width];
  PYFACT_EACH(i, Height) PYFACT_EACH(j, Width) sums[i][j] = Sums{};
  typename Source::Line lines[Width];
  PYFACT_EACH(j, Width) lines[j] = b.line(outer + j, 0);

  const auto step = [&](Index word, Index entries) __attribute__((always_inline)) {
    const Index first = word * Dot::kEntries;
    const Index ahead = first + Width * b.outer_stride();  // the same place in the next lines
    Vec left[Height];
    PYFACT_EACH(i, Height) left[i] = load(a.data + i * a.row_stride + word, words_in<Dot>(entries));
    PYFACT_EACH(j, Width) {
      __builtin_prefetch(lines[j].address(ahead), 0, 2);
      const Vec right = Dot::words_along(lines[j], first, entries);
      PYFACT_EACH(i, Height) sums[i][j] = Dot::multiply_add(left[i], right, sums[i][j]);
    }
  };
  const Index whole_words = b.inner_size() / kStepEntries * kLanes;
  const Index rest = b.inner_size() % kStepEntries;
  split_on_type<Dot>(lines[0].type, [&]() __attribute__((always_inline)) {
    for (Index word = 0; word < whole_words; word += kLanes) step(word, kStepEntries);
  });
  if (rest > 0) step(whole_words, rest);
  PYFACT_EACH(i, Height) add_lanes(sums[i], out + i * stride);
}

// The same, `Width` columns at a time. Kept out of line, so that its pointers fit in registers.
template <class Dot, int Height, int Width, class Source>
__attribute__((noinline)) void add_columns(Left a, const Source b, Range columns, float* out, Index stride) {
  for (Index j = columns.begin; j < columns.end; j += Width)
    add_inner_products<Dot, Height, Width>(a, b, j, out + j, stride);
}

// Every row, for these columns.
template <class Dot, int Width, class Source>
void add_rows(Index rows, Left a, const Source& b, Range columns, float* out, Index stride) {
  constexpr int kHeight = kLanes == 16 ? 4 : 2;  // as many as the registers hold
  const auto strips = [&](auto kernel, Index height) __attribute__((always_inline)) {
    for (; rows >= height; rows -= height) {
      kernel(a, b, columns, out, stride);
      a.data += height * a.row_stride;
      out += height * stride;
    }
  };
  strips(add_columns<Dot, kHeight, Width, Source>, kHeight);
  strips(add_columns<Dot, 1, Width, Source>, 1);
}

// out += a times these columns of the weight, whose inner index must be the contiguous one.
template <class Dot, class Source>
void add_unpacked(Index rows, Left a, const Weight& weight, Range columns, float* out, Index stride) {
  constexpr int kWidth = 4;
  constexpr Index kCachedEntries = 4096;  // of the weight, which stay in L1 from one strip of rows to the next
  const auto b = Source::part(weight, columns, {0, weight.values.rows});
  const Index whole = columns.size() / kWidth * kWidth;
  const Index step = max(kCachedEntries / b.inner_size() / kWidth, 1) * kWidth;
  for (Index j = 0; j < whole; j += step) add_rows<Dot, kWidth>(rows, a, b, {j, min(j + step, whole)}, out, stride);
  if (whole < columns.size()) add_rows<Dot, 1>(rows, a, b, {whole, columns.size()}, out, stride);
}

}  // namespace pyfact::PYFACT_LEVEL
