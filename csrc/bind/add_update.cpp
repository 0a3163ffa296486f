// A whole linear on a few rows in one call, with no dropout and nothing kept for a backward pass.
#include "bind/records.h"

namespace pyfact::bind {
namespace {

// h = scale * (x down) core
void into_rank_space(const Machine& machine, const Matrix& x, const SideArguments& down_side, const Described& core,
                     const Side& up, float scale, const Matrix& h) {
  const auto& [factor, block, bands] = down_side;
  if (!core && block == x.columns) {  // LoRA's, which is stored transposed
    const Term term{.a = x, .b = {operand(factor, x.columns, h.columns, "factor")}, .dot = DotKind::f32};
    const Gemm sum{.out = h, .terms = &term, .term_count = 1, .scaling = {.factor = scale}};
    const Machine one_thread{machine.first, 1};
    return launch(one_thread, kernels::gemm, sum);
  }
  const OwnedSide down(down_side, x.columns);
  const Index width = down.narrow_width();
  require(core || width == h.columns, "ranks");
  std::vector<float> t(x.rows * width);
  const Update update{
      .down = down.side,
      .up = up,
      .core = floats(core, width * h.columns, "core"),
      .scale = scale,
      .t = matrix_of(t.data(), x.rows, width, width),
      .h = h,
  };
  launch(machine, kernels::input_forward, Prologue{.x = x}, &update, Matrix{});
}

// y = the update on x + bias + x weight or, without a weight, y as it was
void add_update(const Machine& machine, const Described& output, const Described& input, const SideArguments& down_side,
                const Described& core, const SideArguments& up_side, float scale, const Described& weight,
                const Described& bias) {
  const Matrix x = required(input, kAny, kAny, "x");
  const Matrix y = required(output, x.rows, kAny, "y");
  const OwnedSide up(up_side, y.columns);
  const Index width = up.narrow_width();
  std::vector<float> narrow(x.rows * width);
  const Matrix h = matrix_of(narrow.data(), x.rows, width, width);
  into_rank_space(machine, x, down_side, core, up.side, scale, h);

  const DotKind dot = weight && x.type == Type::bf16 ? DotKind::bf16 : DotKind::f32;
  std::vector<Term> terms;
  if (weight) terms.push_back({.a = x, .b = {operand(weight, x.columns, y.columns, "weight")}, .dot = dot});
  append_low_rank(terms, h, up.side, dot);
  const Gemm sum{
      .out = y,
      .terms = terms.data(),
      .term_count = Index(terms.size()),
      .start = weight ? Matrix{} : y,
      .bias = optional(bias, 1, y.columns, "bias"),
  };
  launch(machine, kernels::gemm, sum);
}

}  // namespace

void define_add_update(py::module_& module) { module.def("add_update", add_update, Unlocked()); }

}  // namespace pyfact::bind
