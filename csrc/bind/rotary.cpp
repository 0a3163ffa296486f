#include "ops/rotary.h"

#include "bind/arguments.h"

namespace pyfact::bind {
namespace {

using HeadNormArguments = std::pair<Described, float>;
using RotaryArguments = std::tuple<Described, Index, Index, Described, Described, std::vector<HeadNormArguments>, bool>;

// `like` has the shape of qkv.
Rotary read_rotary(const RotaryArguments& given, const Matrix& like) {
  const auto& [qkv, heads, key_heads, cos, sin, norms, interleaved] = given;
  require(heads > 0 && key_heads > 0 && like.columns > 0 && like.columns % (heads + 2 * key_heads) == 0, "heads");
  const Index width = like.columns / (heads + 2 * key_heads);
  Rotary r{
      .qkv = optional(qkv, like.rows, like.columns, "qkv"),
      .heads = heads,
      .key_heads = key_heads,
      .cos = optional(cos, kAny, kAny, "cos"),
      .interleaved = interleaved,
  };
  if (cos) {
    require(r.cos.columns % 2 == 0 && r.cos.columns <= width, "cos");
    require(like.rows == 0 || (r.cos.rows > 0 && like.rows % r.cos.rows == 0), "cos");
    r.sin = required(sin, r.cos.rows, r.cos.columns, "sin");
  }
  if (!norms.empty()) {
    require(norms.size() == 2 && qkv, "head norms");
    r.q_norm = {required(norms[0].first, 1, width, "norm of q"), norms[0].second};
    r.k_norm = {required(norms[1].first, 1, width, "norm of k"), norms[1].second};
  }
  return r;
}

void rotary_forward(const Machine& machine, const RotaryArguments& rotary, const Described& out) {
  require(std::get<0>(rotary).has_value(), "qkv");
  const Matrix target = required(out, kAny, kAny, "out");
  launch(machine, kernels::rotary_forward, read_rotary(rotary, target), target);
}

void rotary_backward(const Machine& machine, const RotaryArguments& rotary, const Described& dout,
                     const Described& dqkv) {
  const Matrix target = required(dqkv, kAny, kAny, "dqkv");
  const Matrix source = required(dout, target.rows, target.columns, "dout");
  launch(machine, kernels::rotary_backward, read_rotary(rotary, target), source, target);
}

}  // namespace

void define_rotary(py::module_& module) {
  module.def("rotary_forward", rotary_forward, Unlocked());
  module.def("rotary_backward", rotary_backward, Unlocked());
}

}  // namespace pyfact::bind
