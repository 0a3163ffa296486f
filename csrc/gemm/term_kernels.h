// All that the GEMM knows of a term's Dot and Source, and the table of the pairs that exist.
#pragma once

#include "gemm/dense.h"
#include "gemm/few_rows.h"
#include "gemm/pack.h"
#include "gemm/rotated.h"

namespace pyfact::PYFACT_LEVEL {

struct TermKernels {
  Type entry_type;
  Index entries_per_word;
  Index strip_rows;
  Index step_words;
  Index column_step;
  void (*pack_left)(Dense, float* out, Index stride);
  Right (*pack_right)(const Weight&, Range columns, Range entries, float* out);
  void (*multiply)(Index rows, Index columns, const Product*, Index count, Target);
  void (*add_unpacked)(Index rows, Left, const Weight&, Range columns, float* out, Index stride);
  // If there is one, each term is summed apart, in `whole`, on whole steps of columns.
  void (*to_floats)(const Term&, Range rows, Range columns, Target whole, Target sums);
};

template <class Dot, class Source>
Right pack_part(const Weight& weight, Range columns, Range entries, float* out) {
  return pack_right<Dot>(Source::part(weight, columns, entries), out);
}

template <class Dot, class Source>
constexpr TermKernels kKernelsFor{
    .entry_type = Dot::kType,
    .entries_per_word = Dot::kEntries,
    .strip_rows = Dot::RegisterTile::kRows,
    .step_words = Dot::RegisterTile::kStepWords,
    .column_step = Source::kColumnStep,
    .pack_left = Dot::kShift ? nullptr : pack_left<Dot>,
    .pack_right = pack_part<Dot, Source>,
    .multiply = Dot::RegisterTile::template multiply<Dot>,
    .add_unpacked = add_unpacked<Dot, Source>,
    .to_floats = Source::to_floats,
};

// A line for each pair. The bindings build no term of any other.
inline const TermKernels& kernels_of(const Term& term) {
  const auto is = [&](DotKind dot, Codec codec) { return term.dot == dot && term.b.codec == codec; };
  if (is(DotKind::f32, Codec::dense)) return kKernelsFor<F32, Dense>;
  if (is(DotKind::bf16, Codec::dense)) return kKernelsFor<Bf16, Dense>;
  if (is(DotKind::int8, Codec::rotated)) return kKernelsFor<Int8, Rotated>;
  __builtin_trap();
}

inline Index words_of(const Term& term) { return ceil_div(term.a.columns, kernels_of(term).entries_per_word); }

}  // namespace pyfact::PYFACT_LEVEL
