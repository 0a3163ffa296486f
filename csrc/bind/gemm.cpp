#include "gemm/gemm.h"

#include "bind/records.h"

namespace pyfact::bind {
namespace {

using ScalesArguments = std::tuple<Described, Described, Index>;
using TermArguments = std::tuple<Described, Described, Index, std::optional<ScalesArguments>>;
using LowRankArguments = std::pair<Described, SideArguments>;
using EpilogueArguments = std::tuple<Described, Described, std::optional<ScalingArguments>, Described>;

Term read_term(const TermArguments& given, const Matrix& out, DotKind dot) {
  const auto& [left, right, column, scales] = given;
  Term term{.column = column, .dot = scales ? DotKind::int8 : dot};
  if (scales) {
    const auto& [row_scales, column_scales, width] = *scales;
    require(row_scales.has_value(), "row scales");
    term.a = rounded_rows(left, out.rows, kAny, "left operand");
    term.b = rotated_weight(rotated_operand(right, term.a.columns, kAny, "right operand"), width, column_scales);
    term.row_scales = floats(row_scales, out.rows, "row scales");
  } else {
    term.a = operand(left, out.rows, kAny, "left operand");
    term.b = {operand(right, term.a.columns, kAny, "right operand")};
  }
  require(column >= 0 && column + term.b.values.columns <= out.columns, "right operand");
  return term;
}

void gemm(const Machine& machine, const Described& output, const std::vector<TermArguments>& products,
          const std::optional<LowRankArguments>& low_rank, const EpilogueArguments& epilogue, bool in_bf16,
          const std::optional<GatheredArguments>& gathered) {
  const Matrix out = in_huge_pages(required(output, kAny, kAny, "out"));
  const DotKind dot = in_bf16 ? DotKind::bf16 : DotKind::f32;
  std::vector<Term> terms;
  for (const TermArguments& product : products) terms.push_back(read_term(product, out, dot));
  if (low_rank) {
    const auto& [narrow, side] = *low_rank;
    const OwnedSide owned(side, out.columns);
    append_low_rank(terms, required(narrow, out.rows, owned.narrow_width(), "narrow"), owned.side, dot);
  }
  std::optional<OwnedGathered> mixed;
  if (gathered) mixed.emplace(*gathered, out.rows, kAny, out.columns);
  const auto& [start, bias, scaling, residual] = epilogue;
  const Gemm sum{
      .out = out,
      .terms = terms.data(),
      .term_count = Index(terms.size()),
      .start = optional(start, out.rows, out.columns, "start"),
      .bias = optional(bias, 1, out.columns, "bias"),
      .scaling = read_scaling(scaling, out.rows, out.columns),
      .residual = optional(residual, out.rows, out.columns, "residual"),
      .gathered = mixed ? &mixed->gathered : nullptr,
  };
  launch(machine, kernels::gemm, sum);
}

}  // namespace

void define_gemm(py::module_& module) {
  using py::arg;
  module.def("gemm", gemm, Unlocked(), arg(), arg(), arg(), arg(), arg(), arg(), arg("gathered") = py::none());
}

}  // namespace pyfact::bind
