// A sum of products with its epilogue. Each thread packs its own columns of the weights into its L2 cache, on every
// call, and runs the rows of the left operands past them. A sum's order depends on neither threads nor cache size.
#include "gemm/gemm.h"

#include "gemm/blocking.h"
#include "gemm/finish.h"
#include "gemm/left_operands.h"
#include "parallel.h"

namespace pyfact::PYFACT_LEVEL {
namespace {

constexpr Index kChunkRows = 2048;  // bounds the scratch memory

// Some rows and columns of the output, where the same terms cover every column.
struct Piece {
  Range rows;
  Range columns;
};

// The piece's columns, counted from the term's first.
Range columns_within(const Term& term, const Piece& piece) {
  return {.begin = piece.columns.begin - term.column, .end = piece.columns.end - term.column};
}

// Those that must be computed for them.
Range columns_covered(const Term& term, const Piece& piece) {
  return in_whole_steps(columns_within(term, piece), kernels_of(term).column_step);
}

// A thread's memory.
struct Scratch {
  float* packed;
  float* sums;
  float* whole;  // the sums of a term that is summed apart
  Index whole_stride;
};

// The first term from `index` on that adds to the piece, or the number of terms.
Index next_term(const Gemm& g, Index index, const Piece& piece) {
  const auto adds = [&](const Term& term) { return covers(term, piece.columns.begin) && term.a.columns > 0; };
  while (index < g.term_count && !adds(g.terms[index])) ++index;
  return index;
}

// Whether term `next` goes on summing in the accumulator of term `index`.
bool continues(const Gemm& g, Index index, Index next) {
  const TermKernels& kernels = kernels_of(g.terms[index]);
  if (kernels.to_floats) return next == index;
  return next < g.term_count && &kernels_of(g.terms[next]) == &kernels;
}

void clear_rows(Target sums, Index rows) { std::memset(sums.data, 0, rows * sums.stride * sizeof(float)); }

void compute_unpacked(const Gemm& g, const LeftOperands& lefts, const Piece& piece, const Scratch& scratch) {
  const Index rows = piece.rows.size();
  const Target sums{.data = scratch.sums, .stride = piece.columns.size(), .add = true};
  const Target whole{.data = scratch.whole, .stride = scratch.whole_stride};
  clear_rows(sums, rows);
  for (Index index = next_term(g, 0, piece); index < g.term_count; index = next_term(g, index + 1, piece)) {
    const Term& term = g.terms[index];
    const TermKernels& kernels = kernels_of(term);
    const Left a = lefts.from(index, piece.rows.begin, 0);
    const Target target = kernels.to_floats ? whole : sums;
    if (kernels.to_floats) clear_rows(whole, rows);
    kernels.add_unpacked(rows, a, term.b, columns_covered(term, piece), target.data, target.stride);
    if (kernels.to_floats) kernels.to_floats(term, piece.rows, columns_within(term, piece), whole, sums);
  }
  finish(g, piece.rows, piece.columns, sums.data, sums.stride);
}

// A place along the sum.
struct Position {
  Index term;
  Index word = 0;
  bool has_floats = false;  // whether anything before it has reached the sums
};

// As many slices of a piece's terms as fit in the packing buffer, from a position on.
class Pass {
 public:
  Pass(const Gemm& g, const LeftOperands& lefts, const Piece& piece, Position start, float* packed)
      : g_(g), piece_(piece), start_(start), end_(start) {
    Index packed_words = 0;
    while (!is_last() && count_ < kMostProducts) {
      const Term& term = g.terms[end_.term];
      const TermKernels& kernels = kernels_of(term);
      const Index remaining = words_of(term) - end_.word;
      const Index words = min(even_share(words_of(term), kSliceWords, kernels.step_words), remaining);
      const Index padded = round_up(words, kernels.step_words);
      if (packed_words + padded > kPassWords) break;

      const Index first = end_.word * kernels.entries_per_word;
      const Range entries{.begin = first, .end = min(first + words * kernels.entries_per_word, term.a.columns)};
      const Range columns = columns_covered(term, piece);
      slices_[count_] = {
          .a = lefts.from(end_.term, piece.rows.begin, end_.word),
          .b = kernels.pack_right(term.b, columns, entries, packed),
          .words = words,
      };
      terms_[count_] = end_.term;
      count_ += 1;
      packed += packed_size(padded, columns.size());
      packed_words += padded;
      end_.word += words;
      end_.has_floats |= !kernels.to_floats;
      if (words == remaining) end_ = {.term = next_term(g, end_.term + 1, piece), .word = 0, .has_floats = true};
    }
    terms_[count_] = end_.term;
  }

  Position end() const { return end_; }
  bool is_last() const { return end_.term == g_.term_count; }

  // Takes the piece's strips in order. Slices that share an accumulator go to their register tile together.
  void multiply_strip(Range strip, Target sums, Target whole) {
    if (!count_) clear_rows(sums, strip.size());
    sums.add = start_.has_floats;
    Index first = 0;
    for (Index last = 0; last < count_; ++last) {
      const bool goes_on = continues(g_, terms_[last], terms_[last + 1]);
      if (goes_on && last + 1 < count_) continue;
      const Term& term = g_.terms[terms_[last]];
      const TermKernels& kernels = kernels_of(term);
      const Index count = last + 1 - first;
      if (kernels.to_floats) {
        whole.add = first == 0 && start_.word > 0;
        kernels.multiply(strip.size(), columns_covered(term, piece_).size(), slices_ + first, count, whole);
        if (!goes_on) kernels.to_floats(term, strip, columns_within(term, piece_), whole, sums);
      } else {
        kernels.multiply(strip.size(), sums.stride, slices_ + first, count, sums);
      }
      sums.add = true;
      first = last + 1;
    }
    for (Index i = 0; i < count_; ++i) slices_[i].a.data += strip.size() * slices_[i].a.row_stride;
  }

 private:
  const Gemm& g_;
  const Piece piece_;
  const Position start_;
  Position end_;
  Index count_ = 0;
  Product slices_[kMostProducts];
  Index terms_[kMostProducts + 1];  // of each slice, and of the next pass's first
};

void compute_packed(const Gemm& g, const LeftOperands& lefts, const Piece& piece, Index strip_rows,
                    const Scratch& scratch) {
  const auto [rows, columns] = piece;
  const Index stride = round_up(columns.size(), kLanes);
  Position position{.term = next_term(g, 0, piece)};
  for (bool is_first = true;; is_first = false) {
    Pass pass(g, lefts, piece, position, scratch.packed);
    const bool is_only = is_first && pass.is_last();  // then each strip's sums take the place of the last one's
    for (Index row = rows.begin; row < rows.end; row += strip_rows) {
      const Range strip{.begin = row, .end = min(row + strip_rows, rows.end)};
      const Index held_row = is_only ? 0 : row - rows.begin;
      const Target sums{.data = scratch.sums + held_row * stride, .stride = stride};
      const Target whole{.data = scratch.whole + held_row * scratch.whole_stride, .stride = scratch.whole_stride};
      if (pass.is_last()) prefetch_for_finish(g, strip, columns);
      pass.multiply_strip(strip, sums, whole);
      if (pass.is_last()) finish(g, strip, columns, sums.data, stride);
    }
    if (pass.is_last()) return;
    position = pass.end();
  }
}

// Calls body(piece) for one thread's part of a chunk of rows.
template <class Body>
void for_pieces(const Gemm& g, const Blocking& b, Range chunk, Index share, Body body) {
  const Index top = chunk.begin + share / b.grid_width * b.thread_rows;
  const Range rows{.begin = top, .end = min(top + b.thread_rows, chunk.end)};
  if (rows.size() <= 0) return;
  const Index place = share % b.grid_width;
  const Index end = min(b.panels * (place + 1) / b.grid_width * b.panel, g.out.columns);
  for (Index column = b.panels * place / b.grid_width * b.panel; column < end;) {
    const Index cut = next_cut(g, column, end);
    const Range columns{.begin = column, .end = min(cut, column + even_share(cut - column, b.widest, b.panel))};
    body(Piece{.rows = rows, .columns = columns});
    column = columns.end;
  }
}

void compute_chunk(const Gemm& g, Range chunk, int threads) {
  const LeftOperands lefts(g, chunk, threads);
  const Blocking b = blocking_for(g, chunk.size(), threads);
  const Index covered = b.widest + b.overhang;
  const Index whole_stride = b.overhang ? covered : 0;
  const Buffer packed(b.packs ? b.pass_words * covered : 0, threads);
  const Buffer sums(b.sum_rows * b.widest, threads);
  const Buffer whole(b.sum_rows * whole_stride, threads);
  parallel(threads, threads, [&](Index, Index first, Index last) {
    for (Index share = first; share < last; ++share) {
      const Scratch scratch{packed[share], sums[share], whole[share], whole_stride};
      for_pieces(g, b, chunk, share, [&](const Piece& piece) {
        if (b.packs)
          compute_packed(g, lefts, piece, b.strip_rows, scratch);
        else
          compute_unpacked(g, lefts, piece, scratch);
      });
    }
  });
}

// In floats of a plain pass over memory.
Index work_of(const Gemm& g) {
  Index work = g.out.rows * g.out.columns * (g.gathered ? 1 + g.gathered->depth / 4 : 1);
  for (Index index = 0; index < g.term_count; ++index) {
    const Matrix& weight = g.terms[index].b.values;
    work += (g.out.rows + kLanes) * weight.rows * weight.columns / kLanes;
  }
  return work;
}

}  // namespace

void gemm(const Gemm& g, int threads) {
  threads = threads_for(work_of(g), threads);
  const Index height = even_share(g.out.rows, kChunkRows, VectorTile::kRows);
  for (Index row = 0; row < g.out.rows; row += height)
    compute_chunk(g, {.begin = row, .end = min(row + height, g.out.rows)}, threads);
}

}  // namespace pyfact::PYFACT_LEVEL
