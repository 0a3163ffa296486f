// A whole linear on a few rows in one call, with no dropout and nothing kept for a backward pass.
#include "bind/records.h"

namespace pyfact::bind {
namespace {

using FactorArguments = std::tuple<SideArguments, Described, SideArguments, float>;  // down, core, up, scale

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
  launch(machine, kernels::input_forward, Prologue{.x = x}, &update, GemmInput{.type = Type::f32});
}

// Owns the rounded rows of its term, which is x times a weight in int8.
struct RotatedProduct {
  std::vector<float> words;
  std::vector<float> row_scales;
  Term term;

  RotatedProduct(const Machine& machine, const Matrix& x, const Described& weight, const Described& scales, Index width)
      : words(x.rows * padded(x.columns) / sizeof(float)), row_scales(x.rows) {
    const Index columns = padded(x.columns);
    char* const data = reinterpret_cast<char*>(words.data());
    const Matrix whole{.data = data, .type = Type::i8, .rows = x.rows, .columns = columns, .row_stride = columns};
    const Matrix values = transposed(rotated_operand(weight, kAny, columns, "weight"));
    term = {.a = whole, .b = rotated_weight(values, width, scales), .dot = DotKind::int8, .row_scales = row_scales.data()};
    const Rounding rounding{.width = x.columns, .values = whole, .scales = row_scales.data()};
    launch(machine, kernels::input_forward, Prologue{.x = x}, nullptr, GemmInput{.type = x.type, .rounding = rounding});
  }
};

// y = the update on x + bias + x weight^T or, without a weight, y as it was. A weight with scales is in int8.
void linear_at_once(const Machine& machine, const Described& output, const Described& input,
                    const std::optional<FactorArguments>& update, const Described& weight, const Described& scales,
                    const Described& bias) {
  const Matrix x = required(input, kAny, kAny, "x");
  const Matrix y = required(output, x.rows, kAny, "y");
  const DotKind dot = weight && x.type == Type::bf16 ? DotKind::bf16 : DotKind::f32;
  std::vector<Term> terms;
  std::optional<RotatedProduct> rotated;
  if (scales)
    terms.push_back(rotated.emplace(machine, x, weight, scales, y.columns).term);
  else if (weight)
    terms.push_back({.a = x, .b = {transposed(operand(weight, y.columns, x.columns, "weight"))}, .dot = dot});

  std::vector<float> narrow;
  if (update) {
    const auto& [down_side, core, up_side, scale] = *update;
    const OwnedSide up(up_side, y.columns);
    const Index width = up.narrow_width();
    narrow.resize(x.rows * width);
    const Matrix h = matrix_of(narrow.data(), x.rows, width, width);
    into_rank_space(machine, x, down_side, core, up.side, scale, h);
    append_low_rank(terms, h, up.side, dot);
  }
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

void define_linear_at_once(py::module_& module) { module.def("linear_at_once", linear_at_once, Unlocked()); }

}  // namespace pyfact::bind
