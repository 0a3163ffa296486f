// A sum of products with its epilogue. Each thread packs its own columns of the weights into its L2 cache, on every
// call, and runs the rows of the left operands past them. A sum's order depends on neither threads nor cache size.
#include "gemm/gemm.h"

#include <unistd.h>

#include "gemm/expand.h"
#include "gemm/pack.h"
#include "parallel.h"

namespace pyfact::PYFACT_LEVEL {
namespace {

constexpr Index kSliceWords = 1024;             // of one term, packed at a time
constexpr Index kPassWords = kSliceWords + 128;  // leaves room for a low-rank term beside a whole slice
constexpr Index kChunkRows = 2048;              // bounds the scratch memory
constexpr Index kWidest = 768;                  // columns at a time: a strip of their sums stays in L1
constexpr Index kFewRows = 8;                   // up to here, packing a weight costs more than it saves
constexpr Index kPackingInRows = 64;            // packing a panel takes about as long as this many rows do

// Half of L2; the rest is for the rows that stream through.
Index packing_budget_words() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
  const Index bytes = 0;
#endif
  return min(max(bytes, 512 << 10), 2 << 20) / 8;
}

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

bool covers(const Term& term, Index column) { return term.column <= column && column < term.column + term.b.columns; }

// The columns from `begin` that the same terms cover end here.
Index next_cut(const Gemm& g, Index begin, Index end) {
  for (const Term* term = g.terms; term < g.terms + g.term_count; ++term) {
    if (term->column > begin) end = min(end, term->column);
    if (covers(*term, begin)) end = min(end, term->column + term->b.columns);
  }
  return end;
}

void finish(const Gemm& g, Range rows, Range columns, float* sums, Index stride) {
  if (g.gathered) expand(*g.gathered, rows.begin, rows.end, columns.begin, columns.end, sums, stride);
  const Row bias = row_of(g.bias, 0, columns.begin);
  for (Index row = rows.begin; row < rows.end; ++row, sums += stride) {
    const Row out = row_of(g.out, row, columns.begin), start = row_of(g.start, row, columns.begin);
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

// sums[Height, Width] += a b^T, with each sum taken along the vectors of b as it lies in memory.
template <bool Pairs, int Height, int Width>
void add_dots(Left a, const Matrix b, float* sums, Index stride) {
  Vec dots[Height][Width];
  Row weights[Width];
  PYFACT_EACH(j, Width) weights[j] = row_of(b, j);
  PYFACT_EACH(i, Height) PYFACT_EACH(j, Width) dots[i][j] = Vec{};
  const Index words = words_in<Pairs>(b.columns), whole = (b.columns >> Pairs) / kLanes * kLanes;
  const auto step = [&](Index word, Index entries) __attribute__((always_inline)) {
    Vec left[Height];
    PYFACT_EACH(i, Height) left[i] = load(a.data + i * a.row_stride + word, words_in<Pairs>(entries));
    PYFACT_EACH(j, Width) {
      const Row at = weights[j].from(word << Pairs);
      __builtin_prefetch(at.from(Width * b.row_stride).data, 0, 2);
      const Vec right = words_along<Pairs>(at, 0, entries);
      PYFACT_EACH(i, Height) dots[i][j] = multiply_add<Pairs>(left[i], right, dots[i][j]);
    }
  };
  for (Index word = 0; word < whole; word += kLanes) step(word, kLanes << Pairs);
  if (whole < words) step(whole, b.columns - (whole << Pairs));
  PYFACT_EACH(i, Height) PYFACT_EACH(j, Width) sums[i * stride + j] += sum(dots[i][j]);
}

template <bool Pairs, int Width>
void add_dots(Index rows, Left a, const Matrix& b, float* sums, Index stride) {
  constexpr int kHeight = kLanes == 16 ? 4 : 2;
  for (; rows >= kHeight; rows -= kHeight, a.data += kHeight * a.row_stride, sums += kHeight * stride)
    add_dots<Pairs, kHeight, Width>(a, b, sums, stride);
  for (; rows > 0; --rows, a.data += a.row_stride, sums += stride) add_dots<Pairs, 1, Width>(a, b, sums, stride);
}

// One chunk of the output's rows.
template <bool Pairs>
class Chunk {
 public:
  Chunk(const Gemm& g, Range rows, int threads)
      : g_(g), rows_(rows), threads_(threads), staged_(staged_before(g.term_count)) {}

  void run() {
    stage_left_operands();
    const Index panels = ceil_div(g_.out.columns, kPanel), across = threads_across(panels), down = threads_ / across;
    const Index height = round_up(ceil_div(rows_.size(), down), kStripRows<Pairs>);
    Index deepest = 1, most_terms = 0;
    for (Index column = 0; column < g_.out.columns; column = next_cut(g_, column, g_.out.columns)) {
      Index words = 0, terms = 0;
      for (Index index = 0; index < g_.term_count; ++index)
        if (covers(g_.terms[index], column)) words += padded_words<Pairs>(g_.terms[index].a.columns), ++terms;
      deepest = max(deepest, words), most_terms = max(most_terms, terms);
    }
    const bool few = takes_dot_products(), one_pass = deepest <= kPassWords && 2 * most_terms <= kMostProducts;
    const Index depth = min(deepest, kPassWords);
    const Index fitting = packing_budget_words() / (one_pass ? depth : kSliceWords) / kPanel * kPanel;
    const Index widest = min(min(max(fitting, kPanel), kWidest), ceil_div(panels, across) * kPanel);
    const Buffer packed(few ? 0 : depth * widest, threads_);
    const Buffer sums((few || !one_pass ? height : kStripRows<Pairs>) * widest, threads_);

    parallel(threads_, threads_, [&](Index, Index first, Index last) {
      for (Index share = first; share < last; ++share) {
        const Index top = rows_.begin + share / across * height, place = share % across;
        const Range rows{top, min(top + height, rows_.end)};
        const Index end = min(panels * (place + 1) / across * kPanel, g_.out.columns);
        for (Index column = panels * place / across * kPanel; column < end && rows.size() > 0;) {
          const Index cut = next_cut(g_, column, end);
          const Range columns{column, min(cut, column + even_share(cut - column, widest, kPanel))};
          if (few)
            by_dot_products(rows, columns, sums[share]);
          else
            by_panels(rows, columns, packed[share], sums[share]);
          column = columns.end;
        }
      }
    });
  }

 private:
  // A run of one term's words.
  struct Slice {
    Index term, word;
  };

  static Index words_of(const Term& term) { return words_in<Pairs>(term.a.columns); }
  static Index staged_stride(const Term& term) { return round_up(words_of(term), kLanes); }

  static bool readable_in_place(const Matrix& a) {
    if (!inner_is_contiguous(a)) return false;
    if (!Pairs) return a.type == Type::f32;
    return a.type == Type::bf16 && (a.columns | a.row_stride | reinterpret_cast<std::uintptr_t>(a.data) / 2) % 2 == 0;
  }

  // Several weights in a row may share their left operand.
  bool needs_staging(Index index) const {
    const Matrix& a = g_.terms[index].a;
    const Matrix* before = index ? &g_.terms[index - 1].a : nullptr;
    return !readable_in_place(a) && !(before && before->data == a.data && before->columns == a.columns);
  }

  Index staged_before(Index end) const {
    Index words = 0;
    for (Index index = 0; index < end; ++index)
      if (needs_staging(index)) words += rows_.size() * staged_stride(g_.terms[index]);
    return words;
  }

  void stage_left_operands() const {
    const Index total = staged_before(g_.term_count);
    if (!total) return;
    parallel(ceil_div(rows_.size(), kLanes), threads_for(total, threads_), [&](Index, Index begin, Index end) {
      const Index top = begin * kLanes, rows = min(end * kLanes, rows_.size()) - top;
      for (Index index = 0; index < g_.term_count && rows > 0; ++index) {
        const Term& term = g_.terms[index];
        if (!needs_staging(index)) continue;
        float* out = staged_[0] + staged_before(index) + top * staged_stride(term);
        pack_left<Pairs>(part_of(term.a, rows_.begin + top, rows, 0, term.a.columns), out, staged_stride(term));
      }
    });
  }

  Left left_of(Index index, Index row) const {
    const Term& term = g_.terms[index];
    if (readable_in_place(term.a))
      return {reinterpret_cast<float*>(row_of(term.a, row).data), term.a.row_stride >> Pairs};
    while (!needs_staging(index)) --index;
    return {staged_[0] + staged_before(index) + (row - rows_.begin) * staged_stride(term), staged_stride(term)};
  }

  // The threads form a grid. Those in one column of it each pack the same weights.
  Index threads_across(Index panels) const {
    Index best = 1, least = 0;
    for (Index across = 1; across <= threads_; ++across) {
      const Index time = ceil_div(panels, across) * (ceil_div(rows_.size(), threads_ / across) + kPackingInRows);
      if (threads_ % across == 0 && (across == 1 || time <= least)) best = across, least = time;
    }
    return best;
  }

  bool takes_dot_products() const {
    for (Index index = 0; index < g_.term_count; ++index)
      if (!inner_is_contiguous(transposed(g_.terms[index].b))) return false;
    return g_.out.rows <= kFewRows;
  }

  void by_dot_products(Range rows, Range columns, float* sums) const {
    const Index width = columns.size();
    std::memset(sums, 0, rows.size() * width * sizeof(float));
    for (Index index = 0; index < g_.term_count; ++index) {
      const Term& term = g_.terms[index];
      if (!covers(term, columns.begin)) continue;
      const Left a = left_of(index, rows.begin);
      const auto weights = [&](Index j) { return part_of(transposed(term.b), columns.begin - term.column + j, 1, 0, term.b.rows); };
      Index j = 0;
      for (; j + 4 <= width; j += 4) add_dots<Pairs, 4>(rows.size(), a, weights(j), sums + j, width);
      for (; j < width; ++j) add_dots<Pairs, 1>(rows.size(), a, weights(j), sums + j, width);
    }
    finish(g_, rows, columns, sums, width);
  }

  // The first slice from this one on that has words for this column.
  Slice settle(Slice slice, Index column) const {
    while (slice.term < g_.term_count &&
           (!covers(g_.terms[slice.term], column) || slice.word >= words_of(g_.terms[slice.term])))
      slice = {slice.term + 1, 0};
    return slice;
  }

  void by_panels(Range rows, Range columns, float* packed, float* sums) const {
    const Index width = columns.size(), stride = round_up(width, kLanes);
    Slice next = settle({0, 0}, columns.begin);
    for (bool first = true, last = false; !last; first = false) {
      // A pass takes as many slices as fit in the packing buffer.
      Product slices[kMostProducts];
      Index count = 0, used = 0;
      while (next.term < g_.term_count && count < kMostProducts) {
        const Term& term = g_.terms[next.term];
        const Index words = min(even_share(words_of(term), kSliceWords, kStepWords<Pairs>), words_of(term) - next.word);
        if (used + words > kPassWords) break;
        const Index inner = next.word << Pairs, entries = min(words << Pairs, term.b.rows - inner);
        const Matrix weights = part_of(transposed(term.b), columns.begin - term.column, width, inner, entries);
        const Left a = left_of(next.term, rows.begin);
        const Right b = pack_right<Pairs>(weights, packed + packed_size(used, width));
        slices[count++] = {{a.data + next.word, a.row_stride}, b, words};
        used += padded_words<Pairs>(entries);
        next = settle({next.term, next.word + words}, columns.begin);
      }
      last = next.term == g_.term_count;

      for (Index row = rows.begin; row < rows.end; row += kStripRows<Pairs>) {
        const Range strip{row, min(row + kStripRows<Pairs>, rows.end)};
        float* target = first && last ? sums : sums + (row - rows.begin) * stride;
        for (Index i = strip.begin; last && i < strip.end; ++i) {
          row_of(g_.out, i, columns.begin).prefetch(width);
          row_of(g_.residual, i, columns.begin).prefetch(width);
        }
        if (!count) std::memset(target, 0, strip.size() * stride * sizeof(float));
        multiply<Pairs>(strip.size(), stride, slices, count, {target, stride, !first});
        for (Index s = 0; s < count; ++s) slices[s].a.data += strip.size() * slices[s].a.row_stride;
        if (last) finish(g_, strip, columns, target, stride);
      }
    }
  }

  const Gemm& g_;
  const Range rows_;
  const int threads_;
  const Buffer staged_;
};

}  // namespace

void gemm(const Gemm& g, int threads) {
  Index work = g.out.rows * g.out.columns * (g.gathered ? 1 + g.gathered->depth / 4 : 1);
  for (Index index = 0; index < g.term_count; ++index)
    work += (g.out.rows + kLanes) * g.terms[index].b.rows * g.terms[index].b.columns / kLanes;
  threads = threads_for(work, threads);
  const Index height = even_share(g.out.rows, kChunkRows, kStrip);
  for (Index row = 0; row < g.out.rows; row += height) {
    const Range rows{row, min(row + height, g.out.rows)};
    if (kHasPairs && g.in_bf16)
      Chunk<kHasPairs>(g, rows, threads).run();
    else
      Chunk<false>(g, rows, threads).run();
  }
}

}  // namespace pyfact::PYFACT_LEVEL
