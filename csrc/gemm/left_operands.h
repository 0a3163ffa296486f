// Some rows of each term's left operand, as its Dot's words: in place where they are that already, and else staged.
#pragma once

#include "gemm/term_kernels.h"
#include "parallel.h"

namespace pyfact::PYFACT_LEVEL {

class LeftOperands {
 public:
  LeftOperands(const Gemm& g, Range rows, int threads)
      : g_(g),
        rows_(rows),
        staged_words_(count_staged_words()),
        staged_(staged_words_),
        lefts_(new Left[g.term_count]) {
    place();
    if (staged_words_) stage(threads_for(staged_words_, threads));
  }
  ~LeftOperands() { delete[] lefts_; }

  // The operand of term `index`, from a row of the output and a word on.
  Left from(Index index, Index row, Index word) const {
    const Left& left = lefts_[index];
    return {.data = left.data + (row - rows_.begin) * left.row_stride + word, .row_stride = left.row_stride};
  }

 private:
  static Index staged_stride(const Term& term) { return round_up(words_of(term), kLanes); }

  static bool is_readable_in_place(const Term& term) { return lies_in_words(term.a, kernels_of(term).entry_type); }

  // Several weights in a row may share their left operand.
  bool repeats_the_last(Index index) const {
    if (index == 0 || g_.terms[index].dot != g_.terms[index - 1].dot) return false;
    const Matrix& a = g_.terms[index].a;
    const Matrix& last = g_.terms[index - 1].a;
    return a.data == last.data && a.type == last.type && a.columns == last.columns && a.row_stride == last.row_stride &&
           a.column_stride == last.column_stride;
  }

  bool needs_staging(Index index) const { return !is_readable_in_place(g_.terms[index]) && !repeats_the_last(index); }

  Index count_staged_words() const {
    Index words = 0;
    for (Index index = 0; index < g_.term_count; ++index)
      if (needs_staging(index)) words += rows_.size() * staged_stride(g_.terms[index]);
    return words;
  }

  void place() {
    const float* unused = staged_[0];
    for (Index index = 0; index < g_.term_count; ++index) {
      const Term& term = g_.terms[index];
      if (needs_staging(index)) {
        lefts_[index] = {.data = unused, .row_stride = staged_stride(term)};
        unused += rows_.size() * staged_stride(term);
      } else if (repeats_the_last(index)) {
        lefts_[index] = lefts_[index - 1];
      } else {
        const float* first = reinterpret_cast<float*>(row_of(term.a, rows_.begin).data);
        lefts_[index] = {.data = first, .row_stride = term.a.row_stride / kernels_of(term).entries_per_word};
      }
    }
  }

  void stage(int threads) {
    parallel(ceil_div(rows_.size(), kLanes), threads, [&](Index, Index begin, Index end) {
      const Range share{.begin = rows_.begin + begin * kLanes, .end = min(rows_.begin + end * kLanes, rows_.end)};
      for (Index index = 0; index < g_.term_count && share.size() > 0; ++index) {
        if (!needs_staging(index)) continue;
        const Term& term = g_.terms[index];
        const Dense source{part_of(term.a, share.begin, share.size(), 0, term.a.columns)};
        const Left staged = from(index, share.begin, 0);
        kernels_of(term).pack_left(source, const_cast<float*>(staged.data), staged.row_stride);
      }
    });
  }

  const Gemm& g_;
  const Range rows_;
  const Index staged_words_;
  const Buffer staged_;
  Left* const lefts_;
};

}  // namespace pyfact::PYFACT_LEVEL
