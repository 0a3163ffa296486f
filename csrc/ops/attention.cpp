// Attention on threads. Sums and the softmax are in fp32. bf16 is multiplied as such where the CPU can.
#include "ops/attention.h"

#include <deque>

#include "ops/attention/backward.h"
#include "ops/attention/forward.h"

namespace pyfact::PYFACT_LEVEL {
namespace {

using namespace attention;

// Makes a worker for each share, and runs it.
template <class Worker, class Arrays>
std::deque<Worker> work_on_shares(const Tiling& t, const Arrays& arrays) {
  std::deque<Worker> workers;
  while (workers.size() < t.shares().size()) workers.emplace_back(t, arrays);
  parallel(workers.size(), workers.size(), [&](Index, Index begin, Index end) {
    for (Index i = begin; i < end; ++i) workers[i].take(t.shares()[i]);
  });
  return workers;
}

template <class Dot>
void forward(const Tiling& t, const Matrix& out) {
  work_on_shares<Forward<Dot>>(t, out);
}

// Writes these keys' gradients in the groups that several threads worked on, summed in the threads' order.
template <class Dot>
void finish_groups(const Tiling& t, const AttentionBackward& io, const std::deque<Backward<Dot>>& workers, Range keys) {
  const KeySums* total = &workers[0].begun;
  for (Index i = 1; i < Index(workers.size()); ++i) {
    const Share share = t.shares()[i];
    const Index group_end = round_up(share.begin, t.tiles_per_group);
    if (share.begin < group_end) {
      total->add(workers[i].joined, keys);
      if (share.end >= group_end) total->write(io, share.begin / t.tiles_per_group, keys);
    }
    if (share.end > group_end) total = &workers[i].begun;
  }
}

template <class Dot>
void backward(const Tiling& t, const AttentionBackward& io) {
  const auto workers = work_on_shares<Backward<Dot>>(t, io);
  const Index tokens = io.dq.rows / t.a.batch;
  parallel(t.keys, workers.size(), [&](Index, Index begin, Index end) { finish_groups(t, io, workers, {begin, end}); });
  if (t.a.queries == tokens) return;
  parallel(t.a.batch, workers.size(), [&](Index, Index begin, Index end) {
    for (Index sample = begin; sample < end; ++sample)
      clear(part_of(io.dq, sample * tokens + t.a.queries, tokens - t.a.queries, 0, io.dq.columns));
  });
}

bool is_in_bf16(const Attention& a) {
  return a.q.type == Type::bf16 && a.k.type == Type::bf16 && a.v.type == Type::bf16;
}

}  // namespace

void attention_forward(const Attention& a, Matrix out, int threads) {
  (is_in_bf16(a) ? forward<Bf16> : forward<F32>)(Tiling(a, threads), out);
}

void attention_backward(const Attention& a, const AttentionBackward& io, int threads) {
  (is_in_bf16(a) ? backward<Bf16> : backward<F32>)(Tiling(a, threads), io);
}

}  // namespace pyfact::PYFACT_LEVEL
