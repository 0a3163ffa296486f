#include "ops/attention.h"

#include "bind/arguments.h"

namespace pyfact::bind {
namespace {

using MaskArguments = std::tuple<Described, Index, Index>;
using RangesArguments = std::tuple<std::uintptr_t, Index, Index>;
using AttentionArguments = std::tuple<Described, Described, Described, Index, Index, Index, Index, float, float, bool,
                                      std::optional<RangesArguments>, std::optional<MaskArguments>, Described, float>;

Attention read_attention(const AttentionArguments& given) {
  const auto& [q, k, v, batch, heads, key_heads, queries, scale, cap, causal, ranges, mask, keep, keep_scale] = given;
  Attention a{
      .batch = batch,
      .heads = heads,
      .key_heads = key_heads,
      .queries = queries,
      .scale = scale,
      .cap = cap,
      .causal = causal,
      .keep_scale = keep_scale,
  };
  a.q = required(q, kAny, kAny, "q");
  require(heads > 0 && a.q.columns > 0 && a.q.columns % heads == 0, "heads");
  require(key_heads > 0 && heads % key_heads == 0, "key heads");
  a.k = required(k, kAny, a.q.columns / heads * key_heads, "k");
  a.v = required(v, a.k.rows, a.k.columns, "v");
  require(batch > 0 && a.q.rows % batch == 0 && a.k.rows > 0 && a.k.rows % batch == 0, "batch");
  require(queries > 0 && queries <= a.q.rows / batch, "queries");
  const Index keys = a.k.rows / batch;
  if (ranges) {
    const auto& [address, samples, length] = *ranges;
    require(address && (samples == 1 || samples == batch) && length == queries, "ranges");
    a.ranges = reinterpret_cast<const std::int32_t*>(address);
    a.ranges_batch_stride = samples == 1 ? 0 : 2 * queries;
  }
  if (mask) {
    const auto& [first, batch_stride, head_stride] = *mask;
    a.mask = any_matrix(first, queries, keys, "mask");
    require(a.mask.column_stride == 1, "mask");
    a.mask_batch_stride = batch_stride;
    a.mask_head_stride = head_stride;
  }
  a.keep = flags(keep, batch * heads * queries, keys, "keep");
  return a;
}

void attention_forward(const Machine& machine, const AttentionArguments& attention, const Described& out) {
  const Attention a = read_attention(attention);
  launch(machine, kernels::attention_forward, a, required(out, a.batch * a.queries, a.q.columns, "out"));
}

void attention_backward(const Machine& machine, const AttentionArguments& attention, const Described& dout,
                        const Described& dq, const Described& dk, const Described& dv) {
  const Attention a = read_attention(attention);
  const Index width = a.q.columns;
  const AttentionBackward io{
      .dout = required(dout, a.batch * a.queries, width, "dout"),
      .dq = required(dq, a.q.rows, width, "dq"),
      .dk = required(dk, a.k.rows, a.k.columns, "dk"),
      .dv = required(dv, a.k.rows, a.k.columns, "dv"),
  };
  launch(machine, kernels::attention_backward, a, io);
}

}  // namespace

void define_attention(py::module_& module) {
  module.def("attention_forward", attention_forward, Unlocked());
  module.def("attention_backward", attention_backward, Unlocked());
}

}  // namespace pyfact::bind
