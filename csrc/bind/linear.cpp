#include "ops/linear.h"

#include "bind/records.h"

namespace pyfact::bind {
namespace {

using UpdateArguments = std::tuple<SideArguments, SideArguments, Described, Described, float, Described, Described>;

struct OwnedUpdate {
  OwnedSide down;
  OwnedSide up;
  Update update;

  OwnedUpdate(const UpdateArguments& given, Index rows, Index in_width, Index out_width)
      : down(std::get<0>(given), in_width), up(std::get<1>(given), out_width) {
    const auto& [down_side, up_side, core, keep, scale, t, h] = given;
    require(core || down.narrow_width() == up.narrow_width(), "ranks");
    update = {
        .down = down.side,
        .up = up.side,
        .core = floats(core, core_size(), "core"),
        .keep = flags(keep, rows, up.narrow_width(), "keep"),
        .scale = scale,
        .t = core ? required(t, rows, down.narrow_width(), "t") : Matrix{},
        .h = required(h, rows, up.narrow_width(), "h"),
    };
  }

  Index core_size() const { return down.narrow_width() * up.narrow_width(); }
};

const Update* update_in(const std::optional<OwnedUpdate>& owned) { return owned ? &owned->update : nullptr; }

void input_forward(const Machine& machine, const PrologueArguments& prologue,
                   const std::optional<UpdateArguments>& update, const GemmInputArguments& out) {
  const Prologue p = read_prologue(prologue);
  std::optional<OwnedUpdate> owned;
  if (update) owned.emplace(*update, p.x.rows, z_width(p), kAny);
  launch(machine, kernels::input_forward, p, update_in(owned), read_gemm_input(out, p));
}

void input_backward(const Machine& machine, const PrologueArguments& prologue,
                    const std::optional<UpdateArguments>& update, const Described& dz, const Described& dt,
                    const Described& addend, const Described& dx, const Described& ddown) {
  const Prologue p = read_prologue(prologue);
  const Index rows = p.x.rows;
  require((dz || !dx) && (update || !ddown), "gradients");
  InputBackward io{};
  io.dz = optional(dz, rows, z_width(p), "dz");
  io.addend = optional(addend, rows, p.x.columns, "addend");
  io.dx = optional(dx, rows, p.x.columns, "dx");
  std::optional<OwnedUpdate> owned;
  if (ddown) {
    owned.emplace(*update, rows, z_width(p), kAny);
    io.dt = required(dt, rows, owned->down.narrow_width(), "dt");
    io.ddown = floats(ddown, owned->down.factor_size(), "ddown");
  }
  launch(machine, kernels::input_backward, p, update_in(owned), io);
}

void output_backward(const Machine& machine, const std::optional<ScalingArguments>& scaling,
                     const std::optional<UpdateArguments>& update, const Described& dy, const Described& scaled,
                     const Described& dt, const Described& dcore, const Described& dup,
                     const std::vector<RoundingArguments>& rounded) {
  OutputBackward io{};
  io.dy = required(dy, kAny, kAny, "dy");
  const Index rows = io.dy.rows;
  const Index columns = io.dy.columns;
  require(scaled || !scaling, "scaled");
  io.scaled = optional(scaled, rows, columns, "scaled");
  std::vector<Rounding> roundings;
  for (const RoundingArguments& given : rounded) roundings.push_back(read_rounding(given, rows, columns));
  io.roundings = roundings.data();
  io.rounding_count = roundings.size();
  std::optional<OwnedUpdate> owned;
  if (update) {
    owned.emplace(*update, rows, kAny, columns);
    require(owned->update.core || !dcore, "dcore");
    io.dt = required(dt, rows, owned->down.narrow_width(), "dt");
    io.dcore = floats(dcore, owned->core_size(), "dcore");
    io.dup = floats(dup, owned->up.factor_size(), "dup");
  }
  launch(machine, kernels::output_backward, read_scaling(scaling, rows, columns), update_in(owned), io);
}

}  // namespace

void define_linear(py::module_& module) {
  using py::arg;
  module.def("input_forward", input_forward, Unlocked());
  module.def("input_backward", input_backward, Unlocked(), arg(), arg(), arg(), arg("dz"), arg("dt"), arg("addend"),
             arg("dx"), arg("ddown"));
  module.def("output_backward", output_backward, Unlocked(), arg(), arg(), arg(), arg("dy"), arg("scaled"), arg("dt"),
             arg("dcore"), arg("dup"), arg("roundings"));
}

}  // namespace pyfact::bind
