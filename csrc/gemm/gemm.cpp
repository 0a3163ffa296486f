// A sum of products with its epilogue. Each thread packs its own columns of the weights into its L2 cache, on every
// call, and runs the rows of the left operands past them. A sum's order depends on neither threads nor cache size.
#include "gemm/gemm.h"

#include "gemm/blocking.h"
#include "gemm/expand.h"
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

// The first term from `index` on that adds to the piece, or the number of terms.
Index next_term(const Gemm& g, Index index, const Piece& piece) {
  const auto adds = [&](const Term& term) { return covers(term, piece.columns.begin) && term.a.columns > 0; };
  while (index < g.term_count && !adds(g.terms[index])) ++index;
  return index;
}

// Whether term `next` goes on summing in the accumulator of term `index`.
bool continues(const Gemm& g, Index index, Index next) {
  return next < g.term_count && &kernels_of(g.terms[next]) == &kernels_of(g.terms[index]);
}

void finish(const Gemm& g, Range rows, Range columns, float* sums, Index stride) {
  if (g.gathered) expand(*g.gathered, rows.begin, rows.end, columns.begin, columns.end, sums, stride);
  const Row bias = row_of(g.bias, 0, columns.begin);
  for (Index row = rows.begin; row < rows.end; ++row, sums += stride) {
    const Row out = row_of(g.out, row, columns.begin);
    const Row start = row_of(g.start, row, columns.begin);
    const Row residual = row_of(g.residual, row, columns.begin);
    const RowScaling scaling(g.scaling, row, columns.begin);
    for_vectors(columns.size(), PYFACT_LANES_BODY(i, n) {
      Vec v = load(sums + i, n);
      if (start) v += start.get(i, n);
      if (bias) v += bias.get(i, n);
      v = scaling.apply(v, i, n);
      out.set(i, residual ? v + residual.get(i, n) : v, n);
    });
  }
}

void prefetch_for_finish(const Gemm& g, Range rows, Range columns) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    row_of(g.out, row, columns.begin).prefetch(columns.size());
    row_of(g.residual, row, columns.begin).prefetch(columns.size());
  }
}

void compute_unpacked(const Gemm& g, const LeftOperands& lefts, const Piece& piece, float* sums) {
  const Index rows = piece.rows.size();
  const Index stride = piece.columns.size();
  std::memset(sums, 0, rows * stride * sizeof(float));
  for (Index index = next_term(g, 0, piece); index < g.term_count;) {
    const Term& term = g.terms[index];
    const TermKernels& kernels = kernels_of(term);
    const Left a = lefts.from(index, piece.rows.begin, 0);
    kernels.add_unpacked(rows, a, term.b, columns_within(term, piece), sums, stride);
    const Index next = next_term(g, index + 1, piece);
    if (!continues(g, index, next)) kernels.to_floats(term, piece.rows, piece.columns, {sums, stride});
    index = next;
  }
  finish(g, piece.rows, piece.columns, sums, stride);
}

// A place along the sum.
struct Position {
  Index term;
  Index word;
};

// As many slices of a piece's terms as fit in the packing buffer, from a position on.
class Pass {
 public:
  Pass(const Gemm& g, const LeftOperands& lefts, const Piece& piece, Position start, float* packed)
      : g_(g), columns_(piece.columns), end_(start) {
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
      float* unused = packed + packed_size(packed_words, columns_.size());
      slices_[count_] = {
          .a = lefts.from(end_.term, piece.rows.begin, end_.word),
          .b = kernels.pack_right(term.b, columns_within(term, piece), entries, unused),
          .words = words,
      };
      terms_[count_] = end_.term;
      count_ += 1;
      packed_words += padded;
      end_.word += words;
      if (words == remaining) end_ = {.term = next_term(g, end_.term + 1, piece), .word = 0};
    }
    terms_[count_] = end_.term;
  }

  Position end() const { return end_; }
  bool is_last() const { return end_.term == g_.term_count; }

  // Takes the piece's strips in order. Slices that share an accumulator go to their register tile together.
  void multiply_strip(Range strip, Target sums) {
    if (!count_) std::memset(sums.data, 0, strip.size() * sums.stride * sizeof(float));
    Index first = 0;
    for (Index last = 0; last < count_; ++last) {
      const bool goes_on = continues(g_, terms_[last], terms_[last + 1]);
      if (goes_on && last + 1 < count_) continue;
      const Term& term = g_.terms[terms_[last]];
      const TermKernels& kernels = kernels_of(term);
      kernels.multiply(strip.size(), sums.stride, slices_ + first, last + 1 - first, sums);
      if (!goes_on) kernels.to_floats(term, strip, columns_, sums);
      sums.add = true;
      first = last + 1;
    }
    for (Index i = 0; i < count_; ++i) slices_[i].a.data += strip.size() * slices_[i].a.row_stride;
  }

 private:
  const Gemm& g_;
  const Range columns_;
  Position end_;
  Index count_ = 0;
  Product slices_[kMostProducts];
  Index terms_[kMostProducts + 1];  // of each slice, and of the next pass's first
};

void compute_packed(const Gemm& g, const LeftOperands& lefts, const Piece& piece, Index strip_rows, float* packed,
                    float* sums) {
  const auto [rows, columns] = piece;
  const Index stride = round_up(columns.size(), kLanes);
  Position position{.term = next_term(g, 0, piece), .word = 0};
  for (bool is_first = true;; is_first = false) {
    Pass pass(g, lefts, piece, position, packed);
    const bool is_only = is_first && pass.is_last();  // then each strip's sums take the place of the last one's
    for (Index row = rows.begin; row < rows.end; row += strip_rows) {
      const Range strip{.begin = row, .end = min(row + strip_rows, rows.end)};
      float* strip_sums = is_only ? sums : sums + (row - rows.begin) * stride;
      if (pass.is_last()) prefetch_for_finish(g, strip, columns);
      pass.multiply_strip(strip, {.data = strip_sums, .stride = stride, .add = !is_first});
      if (pass.is_last()) finish(g, strip, columns, strip_sums, stride);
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
  const Index end = min(b.panels * (place + 1) / b.grid_width * kPanel, g.out.columns);
  for (Index column = b.panels * place / b.grid_width * kPanel; column < end;) {
    const Index cut = next_cut(g, column, end);
    const Range columns{.begin = column, .end = min(cut, column + even_share(cut - column, b.widest, kPanel))};
    body(Piece{.rows = rows, .columns = columns});
    column = columns.end;
  }
}

void compute_chunk(const Gemm& g, Range chunk, int threads) {
  const LeftOperands lefts(g, chunk, threads);
  const Blocking b = blocking_for(g, chunk.size(), threads);
  const Buffer packed(b.packs ? b.pass_words * b.widest : 0, threads);
  const Buffer sums(b.sum_rows * b.widest, threads);
  parallel(threads, threads, [&](Index, Index first, Index last) {
    for (Index share = first; share < last; ++share)
      for_pieces(g, b, chunk, share, [&](const Piece& piece) {
        if (b.packs)
          compute_packed(g, lefts, piece, b.strip_rows, packed[share], sums[share]);
        else
          compute_unpacked(g, lefts, piece, sums[share]);
      });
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
