// How a chunk of the output is cut among the threads, and into pieces that fit their caches.
#pragma once

#include <unistd.h>

#include "gemm/term_kernels.h"

namespace pyfact::PYFACT_LEVEL {

constexpr Index kSliceWords = 1024;              // of one term, packed at a time
constexpr Index kPassWords = kSliceWords + 128;  // leaves room for a low-rank term beside a whole slice
constexpr Index kWidest = 768;                   // columns at a time: a strip of their sums stays in L1
constexpr Index kFewRows = 8;                    // up to here, packing a weight costs more than it saves
constexpr Index kPackingInRows = 64;             // packing a panel takes about as long as this many rows do

// Half of L2; the rest is for the rows that stream through. In a small L2, reading those again costs more than a miss.
inline Index packing_budget_words() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
  const Index bytes = 0;
#endif
  return min(max(bytes, 800 << 10), 2 << 20) / 8;
}

inline Index end_of(const Term& term) { return term.column + term.b.values.columns; }
inline bool covers(const Term& term, Index column) { return term.column <= column && column < end_of(term); }

// The columns from `begin` that the same terms cover end here.
inline Index next_cut(const Gemm& g, Index begin, Index end) {
  for (const Term* term = g.terms; term < g.terms + g.term_count; ++term) {
    if (term->column > begin) end = min(end, term->column);
    if (covers(*term, begin)) end = min(end, end_of(*term));
  }
  return end;
}

// What the terms put on one column.
struct SumLength {
  Index words = 0;
  Index terms = 0;
};

inline SumLength sum_length_at(const Gemm& g, Index column) {
  SumLength length;
  for (const Term* term = g.terms; term < g.terms + g.term_count; ++term) {
    if (!covers(*term, column)) continue;
    length.words += round_up(words_of(*term), kernels_of(*term).step_words);
    length.terms += 1;
  }
  return length;
}

inline SumLength longest_sum(const Gemm& g) {
  SumLength longest{.words = 1};
  for (Index column = 0; column < g.out.columns; column = next_cut(g, column, g.out.columns)) {
    const SumLength length = sum_length_at(g, column);
    longest.words = max(longest.words, length.words);
    longest.terms = max(longest.terms, length.terms);
  }
  return longest;
}

inline Index tallest_strip(const Gemm& g) {
  Index rows = VectorTile::kRows;
  for (Index index = 0; index < g.term_count; ++index) rows = max(rows, kernels_of(g.terms[index]).strip_rows);
  return rows;
}

// Pieces start and end at multiples of this where they can.
inline Index column_step(const Gemm& g) {
  Index step = 1;
  for (Index index = 0; index < g.term_count; ++index) step = max(step, kernels_of(g.terms[index]).column_step);
  return step;
}

inline bool packs_weights(const Gemm& g) {
  for (Index index = 0; index < g.term_count; ++index)
    if (!has_contiguous_rows(transposed(g.terms[index].b.values))) return true;
  return g.out.rows > kFewRows;
}

// The threads form a grid. Those in one column of it each pack the same weights.
inline Index best_grid_width(Index rows, Index panels, Index threads) {
  const auto time = [&](Index width) {
    return ceil_div(panels, width) * (ceil_div(rows, threads / width) + kPackingInRows);
  };
  Index best = 1;
  for (Index width = 2; width <= threads; ++width)
    if (threads % width == 0 && time(width) <= time(best)) best = width;
  return best;
}

struct Blocking {
  bool packs;
  Index panel;        // the columns that stay together
  Index panels;       // in the output's width
  Index grid_width;   // in threads
  Index thread_rows;  // that a thread takes
  Index strip_rows;   // that it multiplies at a time
  Index sum_rows;     // whose sums it holds at a time
  Index widest;       // columns at a time
  Index overhang;     // further columns, where a piece cuts through a term's step
  Index pass_words;   // that it packs at a time for each column
};

inline Blocking blocking_for(const Gemm& g, Index rows, Index threads) {
  Blocking b;
  b.packs = packs_weights(g);
  const Index step = column_step(g);
  b.panel = max(kPanel, step);
  b.overhang = step > 1 ? step : 0;
  b.panels = ceil_div(g.out.columns, b.panel);
  b.grid_width = best_grid_width(rows, b.panels, threads);
  b.strip_rows = tallest_strip(g);
  b.thread_rows = round_up(ceil_div(rows, threads / b.grid_width), b.strip_rows);

  const SumLength length = longest_sum(g);
  const bool one_pass = length.words <= kPassWords && 2 * length.terms <= kMostProducts;  // each is two slices at most
  b.pass_words = min(length.words, kPassWords);
  b.sum_rows = b.packs && one_pass ? b.strip_rows : b.thread_rows;

  const Index fitting_panels = packing_budget_words() / (one_pass ? b.pass_words : kSliceWords) / b.panel;
  const Index thread_panels = ceil_div(b.panels, b.grid_width);
  b.widest = min(min(max(fitting_panels, 1), thread_panels) * b.panel, kWidest);
  return b;
}

}  // namespace pyfact::PYFACT_LEVEL
