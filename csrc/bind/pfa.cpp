#include "ops/pfa.h"

#include "bind/arguments.h"

namespace pyfact::bind {
namespace {

using PfaArguments = std::tuple<Index, Described, Described, Described, Described, float, bool, Described>;

Pfa read_pfa(const PfaArguments& given) {
  const auto& [tokens, frames, keys, text, mask, inverse_temperature, mean, weights] = given;
  const Matrix shape = required(weights, kAny, kAny, "weights");
  const Index batch = shape.rows;
  const Index count = shape.columns;
  require(count > 0 && tokens > 0, "frame shape");
  const Matrix texts = required(text, batch, kAny, "text");
  return {
      .batch = batch,
      .count = count,
      .tokens = tokens,
      .frames = required(frames, batch * count * tokens, kAny, "frames"),
      .keys = required(keys, batch * count, texts.columns, "keys"),
      .text = texts,
      .mask = flags(mask, 1, batch * count, "mask"),
      .inverse_temperature = inverse_temperature,
      .mean = mean,
      .weights = floats(weights, batch * count, "weights"),
  };
}

void pfa_forward(const Machine& machine, const PfaArguments& pfa, const Described& out) {
  const Pfa p = read_pfa(pfa);
  launch(machine, kernels::pfa_forward, p, required(out, p.frames.rows, p.frames.columns, "out"));
}

void pfa_backward(const Machine& machine, const PfaArguments& pfa, const Described& dout, const Described& dweights,
                  const Described& dframes, const Described& dkeys, const Described& dtext) {
  const Pfa p = read_pfa(pfa);
  const PfaBackward io{
      .dout = required(dout, p.frames.rows, p.frames.columns, "dout"),
      .dframes = optional(dframes, p.frames.rows, p.frames.columns, "dframes"),
      .dweights = floats(dweights, p.batch * p.count, "dweights"),
      .dkeys = optional(dkeys, p.keys.rows, p.keys.columns, "dkeys"),
      .dtext = floats(dtext, p.batch * p.text.columns, "dtext"),
  };
  launch(machine, kernels::pfa_backward, p, io);
}

}  // namespace

void define_pfa(py::module_& module) {
  module.def("pfa_forward", pfa_forward, Unlocked());
  module.def("pfa_backward", pfa_backward, Unlocked());
}

}  // namespace pyfact::bind
