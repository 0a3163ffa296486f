// A Source's entries, rearranged into the words that a Dot's register tile reads.
#pragma once

#include "gemm/dense.h"
#include "gemm/tile.h"

namespace pyfact::PYFACT_LEVEL {

template <class Dot>
constexpr int kEntryBits = 32 / Dot::kEntries;

template <class Dot>
constexpr Index words_in(Index entries) {
  return ceil_div(entries, Dot::kEntries);
}

template <class Dot>
constexpr Index padded_words(Index entries) {
  return round_up(words_in<Dot>(entries), Dot::RegisterTile::kStepWords);
}

// Whether a left operand can be read as it lies by a Dot with such entries.
inline bool lies_in_words(const Matrix& m, Type entry_type) {
  if (m.type != entry_type || !has_contiguous_rows(m)) return false;
  const auto is_whole_words = [](std::uintptr_t bytes) { return bytes % sizeof(float) == 0; };
  return is_whole_words(reinterpret_cast<std::uintptr_t>(m.data)) && is_whole_words(m.columns * size_of(m.type)) &&
         is_whole_words(m.row_stride * size_of(m.type));
}

// Compiles a loop twice, so that the usual case, entries of the Dot's own type, has no test of the type in it.
template <class Dot, class Loop>
PYFACT_INLINE void split_on_type(Type type, Loop loop) {
  if (type == Dot::kType) return loop();
  loop();
}

// A vector of consecutive words of one outer index, where the inner one is contiguous.
template <class Dot, class Source>
PYFACT_INLINE Vec words_along(const Source& source, Index outer, Index word) {
  const Index first = word * Dot::kEntries;
  return Dot::words_along(source.line(outer, 0), first, source.inner_size() - first);
}

// One word of consecutive outer indices, where those are contiguous.
template <class Dot, class Source>
PYFACT_INLINE Vec words_across(const Source& source, Index outer, Index word) {
  const Index lanes = source.outer_size() - outer;
  const Index first = word * Dot::kEntries;
  Bits words = {};
  PYFACT_EACH(entry, Dot::kEntries) {
    if (entry == 0 || first + entry < source.inner_size())
      words |= Dot::entry_per_lane(source.line(outer, first + entry), 0, lanes) << entry * kEntryBits<Dot>;
  }
  return (Vec)words;
}

// As rows of `stride` words, which must be whole vectors.
template <class Dot>
void pack_left(const Dense source, float* out, Index stride) {
  const Index rows = source.outer_size();
  const Index words = words_in<Dot>(source.inner_size());
  if (source.inner_is_contiguous()) {
    for (Index row = 0; row < rows; ++row)
      for (Index word = 0; word < words; word += kLanes)
        store(out + row * stride + word, words_along<Dot>(source, row, word));
    return;
  }
  for (Index word = 0; word < words; word += kLanes)
    for (Index row = 0; row < rows; row += kLanes) {
      Vec square[kLanes];
      PYFACT_EACH(i, kLanes) square[i] = word + i < words ? words_across<Dot>(source, row, word + i) : Vec{};
      transpose(square);
      PYFACT_EACH(i, kLanes) if (row + i < rows) store(out + (row + i) * stride + word, square[i]);
    }
}

constexpr Index panel_width(Index columns) { return min(kPanel, round_up(columns, kLanes)); }
constexpr Index packed_size(Index words, Index columns) { return words * round_up(columns, panel_width(columns)); }

inline Right packed_right(const float* data, Index words, Index columns) {
  return {.data = data, .inner_stride = panel_width(columns), .panel_stride = words * panel_width(columns)};
}

// A right operand while it is packed.
struct Panels {
  float* data;
  Index words;
  Index width;

  PYFACT_INLINE float* at(Index outer, Index word) const {
    return data + outer / kPanel * words * width + outer % kPanel + word * width;
  }
};

// The inner index is contiguous, as in a linear's forward pass. Squares of words are transposed.
template <class Dot, class Source>
PYFACT_INLINE void pack_along(const Source& source, const Panels& panels) {
  const Index columns = source.outer_size();
  const Index words = words_in<Dot>(source.inner_size());
  for (Index outer = 0; outer < columns; outer += kLanes)
    for (Index word = 0; word < words; word += kLanes) {
      Vec square[kLanes];
      PYFACT_EACH(i, kLanes) square[i] = outer + i < columns ? words_along<Dot>(source, outer + i, word) : Vec{};
      if (Dot::RegisterTile::kOutrunsPacking)
        PYFACT_EACH(i, kLanes) source.line(outer + kLanes + i, word * Dot::kEntries).prefetch(1);
      transpose(square);
      PYFACT_EACH(i, kLanes) if (word + i < words) store(panels.at(outer, word + i), square[i]);
    }
}

// `words_across` with no tails, for the whole panels of a whole word. Returns how many columns it has packed.
template <class Dot, class Source>
PYFACT_INLINE Index pack_whole_panels(const Source& source, Index word, const Panels& panels) {
  const Index first = word * Dot::kEntries;
  if (first + Dot::kEntries > source.inner_size()) return 0;
  typename Source::Line lines[Dot::kEntries];
  PYFACT_EACH(entry, Dot::kEntries) lines[entry] = source.line(0, first + entry);
  const Index columns = source.outer_size() / kPanel * kPanel;
  split_on_type<Dot>(lines[0].type, [&]() __attribute__((always_inline)) {
    float* out = panels.at(0, word);
    for (Index outer = 0; outer < columns; outer += kPanel, out += panels.words * kPanel)
      PYFACT_EACH(j, kPanelVectors) {
        Bits words = {};
        PYFACT_EACH(entry, Dot::kEntries) {
          words |= Dot::entry_per_lane(lines[entry], outer + j * kLanes, kLanes) << entry * kEntryBits<Dot>;
        }
        store(out + j * kLanes, (Vec)words);
      }
  });
  return columns;
}

// The outer index is contiguous, as in a linear's backward pass. A word's entries come from neighbouring lines.
template <class Dot, class Source>
PYFACT_INLINE void pack_across(const Source& source, const Panels& panels) {
  constexpr Index kWordsAhead = 8;  // the hardware does not prefetch across lines
  const Index columns = source.outer_size();
  const Index words = words_in<Dot>(source.inner_size());
  for (Index word = 0; word < words; ++word) {
    const Index ahead = (word + kWordsAhead) * Dot::kEntries;
    for (Index inner = ahead; inner < min(source.inner_size(), ahead + Dot::kEntries); ++inner)
      source.line(0, inner).prefetch(columns);
    Index outer = columns < kPanel ? 0 : pack_whole_panels<Dot>(source, word, panels);
    for (; outer < columns; outer += kLanes) store(panels.at(outer, word), words_across<Dot>(source, outer, word));
  }
}

// As contiguous panels, padded with zeros to whole vectors and whole steps.
template <class Dot, class Source>
Right pack_right(const Source source, float* out) {
  const Index columns = source.outer_size();
  const Index words = words_in<Dot>(source.inner_size());
  const Panels panels{.data = out, .words = padded_words<Dot>(source.inner_size()), .width = panel_width(columns)};
  if (source.inner_is_contiguous())
    pack_along<Dot>(source, panels);
  else
    pack_across<Dot>(source, panels);
  for (Index word = words; word < panels.words; ++word)
    for (Index outer = 0; outer < columns; outer += kLanes) store(panels.at(outer, word), Vec{});
  return packed_right(out, panels.words, columns);
}

}  // namespace pyfact::PYFACT_LEVEL
