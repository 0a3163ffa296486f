#include "ops/loss.h"

#include "bind/arguments.h"

namespace pyfact::bind {
namespace {

void tally_slice(const Machine& machine, const Described& y, Index start, const std::vector<Index>& labels, float scale,
                 std::optional<float> cap, const Described& tallies, const Described& shares, const Described& pull) {
  const Index rows = labels.size();
  const Matrix outputs = required(y, rows, kAny, "y");
  require(outputs.type == Type::f32, "y");
  require(tallies.has_value(), "tallies");
  const LossSlice slice{
      .y = outputs,
      .start = start,
      .labels = labels.data(),
      .scale = scale,
      .is_capped = cap.has_value(),
      .cap = cap.value_or(0),
      .tallies = reinterpret_cast<Tally*>(floats(tallies, rows * sizeof(Tally) / sizeof(float), "tallies")),
      .shares = optional(shares, rows, outputs.columns, "shares"),
      .pull = optional(pull, rows, kAny, "pull"),
  };
  launch(machine, kernels::tally_slice, slice);
}

}  // namespace

void define_loss(py::module_& module) { module.def("tally_slice", tally_slice, Unlocked()); }

}  // namespace pyfact::bind
