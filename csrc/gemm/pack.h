// Operands of any type and either layout, rearranged into the words that `multiply` reads.
// An operand is given as [outer, inner]: a left one as it is, and a right one transposed.
#pragma once

#include "isa/amx.h"
#include "matrix.h"

namespace pyfact::PYFACT_LEVEL {

template <bool Pairs>
constexpr Index words_in(Index inner) {
  return Pairs ? ceil_div(inner, 2) : inner;
}

template <bool Pairs>
constexpr Index padded_words(Index inner) {
  return round_up(words_in<Pairs>(inner), kStepWords<Pairs>);
}

inline bool inner_is_contiguous(const Matrix& m) { return m.column_stride == 1 || m.columns == 1; }

// A vector of consecutive words of one row, which has `inner` entries.
template <bool Pairs>
PYFACT_INLINE Vec words_along(Row row, Index word, Index inner) {
#ifdef __AVX512BF16__
  if (Pairs) {
    const Index at = 2 * word, left = inner - at;
    if (row.type == Type::bf16) return load_bytes<Vec>(row.data + 2 * at, 2 * left);
    return (Vec)_mm512_cvtne2ps_pbh(left > kLanes ? row.get(at + kLanes, left - kLanes) : Vec{}, row.get(at, left));
  }
#endif
  return row.get(word, inner - word);
}

// One word of consecutive rows, for an operand whose outer index is the contiguous one.
template <bool Pairs>
PYFACT_INLINE Vec words_across(const Matrix& m, Index outer, Index word) {
  const Index lanes = m.rows - outer;
  if (!Pairs) return row_of(m, outer, word).get(0, lanes);
  const auto half = [&](Index inner) __attribute__((always_inline)) {
    const Row row = row_of(m, outer, inner);
    return widen(m.type == Type::bf16 ? load_bytes<Halves>(row.data, 2 * lanes) : to_bf16(row.get(0, lanes)));
  };
  return (Vec)(2 * word + 1 < m.columns ? half(2 * word) | half(2 * word + 1) << 16 : half(2 * word));
}

// The same for a whole panel of bf16, the usual case, without a branch.
PYFACT_INLINE void pair_panel(const char* even, const char* odd, float* out) {
  PYFACT_EACH(j, kPanelVectors) {
    const auto half = [=](const char* row) { return widen(load_bytes<Halves>(row + j * sizeof(Halves), sizeof(Halves))); };
    store(out + j * kLanes, (Vec)(half(even) | half(odd) << 16));
  }
}

// As rows of `stride` words, which must be whole vectors.
template <bool Pairs>
void pack_left(const Matrix m, float* out, Index stride) {
  const Index words = words_in<Pairs>(m.columns);
  if (inner_is_contiguous(m)) {
    for (Index row = 0; row < m.rows; ++row)
      for (Index word = 0; word < words; word += kLanes)
        store(out + row * stride + word, words_along<Pairs>(row_of(m, row), word, m.columns));
    return;
  }
  for (Index word = 0; word < words; word += kLanes)
    for (Index row = 0; row < m.rows; row += kLanes) {
      Vec square[kLanes];
      PYFACT_EACH(i, kLanes) square[i] = word + i < words ? words_across<Pairs>(m, row, word + i) : Vec{};
      transpose(square);
      PYFACT_EACH(i, kLanes) if (row + i < m.rows) store(out + (row + i) * stride + word, square[i]);
    }
}

constexpr Index panel_width(Index columns) { return min(kPanel, round_up(columns, kLanes)); }
constexpr Index packed_size(Index words, Index columns) { return words * round_up(columns, panel_width(columns)); }

inline Right packed_right(const float* data, Index words, Index columns) {
  return {data, panel_width(columns), words * panel_width(columns)};
}

// As contiguous panels, padded with zeros to whole vectors and whole steps.
template <bool Pairs = false>
Right pack_right(const Matrix m, float* out) {
  const Index words = words_in<Pairs>(m.columns), padded = padded_words<Pairs>(m.columns), width = panel_width(m.rows);
  const auto place = [&](Index outer) { return out + outer / kPanel * padded * width + outer % kPanel; };
  if (inner_is_contiguous(m)) {
    for (Index outer = 0; outer < m.rows; outer += kLanes)
      for (Index word = 0; word < words; word += kLanes) {
        Vec square[kLanes];
        PYFACT_EACH(i, kLanes)
        square[i] = outer + i < m.rows ? words_along<Pairs>(row_of(m, outer + i), word, m.columns) : Vec{};
        if (kOnAmx<Pairs>)  // whose products are so quick that reading the weight shows
          PYFACT_EACH(i, kLanes) row_of(m, outer + kLanes + i, word << Pairs).prefetch(1);
        transpose(square);
        PYFACT_EACH(i, kLanes) if (word + i < words) store(place(outer) + (word + i) * width, square[i]);
      }
  } else {
    constexpr Index kAhead = 8;  // the hardware does not prefetch across rows
    for (Index word = 0; word < words; ++word) {
      for (Index inner = (word + kAhead) << Pairs; inner < min(m.columns, (word + kAhead + 1) << Pairs); ++inner)
        row_of(m, 0, inner).prefetch(m.rows);
      Index outer = 0;
      if (Pairs && m.type == Type::bf16 && 2 * word + 1 < m.columns)
        for (const Row even = row_of(m, 0, 2 * word), odd = row_of(m, 0, 2 * word + 1); outer + kPanel <= m.rows; outer += kPanel)
          pair_panel(even.data + 2 * outer, odd.data + 2 * outer, place(outer) + word * width);
      for (; outer < m.rows; outer += kLanes)
        store(place(outer) + word * width, words_across<Pairs>(m, outer, word));
    }
  }
  for (Index word = words; word < padded; ++word)
    for (Index outer = 0; outer < m.rows; outer += kLanes) store(place(outer) + word * width, Vec{});
  return packed_right(out, padded, m.rows);
}

}  // namespace pyfact::PYFACT_LEVEL
