// Python's view of the kernels. Its records are the named tuples of pyfact/backends/extension.py, field for field.
#include "bind/arguments.h"

#include <sys/syscall.h>
#include <unistd.h>

namespace py = pybind11;
using namespace pyfact;

namespace {

using Machine = std::pair<std::string, int>;  // SIMD level, threads
using Bands = std::vector<std::pair<Index, Index>>;
using PrologueArguments = std::tuple<Described, Described, Described, float, Described, int, bool, bool>;
using ScalingArguments = std::tuple<float, Described, Described, Described>;
using SideArguments = std::tuple<Described, Index, Bands>;
using UpdateArguments = std::tuple<SideArguments, SideArguments, Described, Described, float, Described, Described>;
using TermArguments = std::tuple<Described, Described, Index>;
using EpilogueArguments = std::tuple<Described, Described, std::optional<ScalingArguments>, Described>;
using GatheredArguments = std::tuple<std::uintptr_t, Index, Index, Index, Bands, Described>;
using MaskArguments = std::tuple<Described, Index, Index>;
using AttentionArguments = std::tuple<Described, Described, Described, Index, Index, Index, float, bool,
                                      std::optional<MaskArguments>, Described, float>;
using PfaArguments = std::tuple<Index, Described, Described, Described, Described, float, bool, Described>;

// Linux lends the tile registers only to a process that asks, and refuses where the CPU has none.
[[maybe_unused]] bool amx_is_granted() {
#ifdef SYS_arch_prctl
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

std::vector<std::pair<std::string, const Kernels*>> find_levels() {
  std::vector<std::pair<std::string, const Kernels*>> found{{"portable", &portable::kernels}};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.emplace_back("avx2", &avx2::kernels);
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512bw"))
    return found;
  found.emplace_back("avx512", &avx512::kernels);
  if (!__builtin_cpu_supports("avx512bf16")) return found;
  found.emplace_back("avx512_bf16", &avx512_bf16::kernels);
  if (amx_is_granted()) found.emplace_back("amx", &amx::kernels);
#endif
  return found;
}

std::vector<std::string> supported_levels() {
  std::vector<std::string> names;
  for (const auto& level : find_levels()) names.push_back(level.first);
  return names;
}

// As far as the choice of GEMM needs to know.
std::string cpu_kind() {
#ifdef __x86_64__
  if (__builtin_cpu_is("znver1")) return "zen1";
  if (__builtin_cpu_is("amd")) return "amd";
#endif
  return "other";
}

const Kernels& on(const Machine& machine) {
  static const auto levels = find_levels();
  require(machine.second > 0, "thread count");
  for (const auto& [name, kernels] : levels)
    if (name == machine.first) return *kernels;
  throw py::value_error("pyfact._C: bad SIMD level");
}

Prologue make_prologue(const PrologueArguments& given) {
  const auto& [x, gamma, beta, eps, stats, activation, gated, rms] = given;
  Prologue p{required(x, kAny, kAny, "x"), {}, {}, eps, nullptr, Activation(activation), gated, rms};
  require(activation >= 0 && activation <= int(Activation::silu) && !(gamma && activation), "activation");
  require(!gated || (activation && p.x.columns % 2 == 0), "gate");
  require(!gamma || stats, "stats");
  p.gamma = optional(gamma, 1, p.x.columns, "norm weight");
  p.beta = optional(beta, 1, p.x.columns, "norm bias");
  if (gamma) p.stats = floats(stats, 2 * p.x.rows, "stats");
  return p;
}

Index z_width(const Prologue& p) { return p.x.columns >> p.gated; }

Scaling make_scaling(const std::optional<ScalingArguments>& given, Index rows, Index columns) {
  if (!given) return {1, {}, {}, nullptr, 1};
  const auto& [factor, gain, keep, sample_gain] = *given;
  const Index samples = optional(sample_gain, kAny, 1, "sample gain").rows;
  require(!sample_gain || !rows || (samples > 0 && rows % samples == 0), "sample gain");
  return {factor, optional(gain, 1, columns, "gain"), flags(keep, rows, columns, "keep"),
          floats(sample_gain, samples, "sample gain"), samples ? rows / samples : 1};
}

// Owns the blocks that its `Side` points to. Each band of columns is cut into blocks; its last may be partial.
struct OwnedSide {
  std::vector<Block> blocks;
  Side side;

  OwnedSide(const SideArguments& given, Index width) {
    const auto& [factor, block, bands] = given;
    require(block > 0, "block");
    for (const auto& [start, size] : bands) {
      require(start >= 0 && size > 0 && (width == kAny || start + size <= width), "band");
      for (Index at = 0; at < size; at += block) blocks.push_back({start + at, std::min(block, size - at)});
    }
    const Matrix m = required(factor, kAny, kAny, "factor");
    const Index count = blocks.size();
    require(count > 0 && m.columns > 0 && (m.rows == block || m.rows == count * block), "factor");
    side = {floats(factor, m.rows * m.columns, "factor"), m.rows != block, block, m.columns, blocks.data(), count};
  }
  OwnedSide(const OwnedSide&) = delete;

  Index narrow_width() const { return side.count * side.rank; }
  Index factor_size() const { return (side.per_block ? side.count : 1) * side.block * side.rank; }
};

struct OwnedUpdate {
  OwnedSide down, up;
  Update update;

  OwnedUpdate(const UpdateArguments& given, Index rows, Index in_width, Index out_width)
      : down(std::get<0>(given), in_width), up(std::get<1>(given), out_width) {
    const auto& [down_side, up_side, core, keep, scale, t, h] = given;
    require(core || down.narrow_width() == up.narrow_width(), "ranks");
    update = {down.side, up.side, floats(core, core_size(), "core"), flags(keep, rows, up.narrow_width(), "keep"), scale,
              core ? required(t, rows, down.narrow_width(), "t") : Matrix{}, required(h, rows, up.narrow_width(), "h")};
  }

  Index core_size() const { return down.narrow_width() * up.narrow_width(); }
};

void input_forward(const Machine& machine, const PrologueArguments& prologue,
                   const std::optional<UpdateArguments>& update, const Described& z) {
  const Prologue p = make_prologue(prologue);
  std::optional<OwnedUpdate> u;
  if (update) u.emplace(*update, p.x.rows, z_width(p), kAny);
  on(machine).input_forward(p, u ? &u->update : nullptr, optional(z, p.x.rows, z_width(p), "z"), machine.second);
}

void input_backward(const Machine& machine, const PrologueArguments& prologue,
                    const std::optional<UpdateArguments>& update, const Described& dz, const Described& dt,
                    const Described& addend, const Described& dx, const Described& ddown) {
  const Prologue p = make_prologue(prologue);
  const Index rows = p.x.rows;
  require((dz || !dx) && (update || !ddown), "gradients");
  std::optional<OwnedUpdate> u;
  InputBackward io{optional(dz, rows, z_width(p), "dz"), {}, optional(addend, rows, p.x.columns, "addend"),
                   optional(dx, rows, p.x.columns, "dx"), nullptr};
  if (ddown) {
    u.emplace(*update, rows, z_width(p), kAny);
    io.dt = required(dt, rows, u->down.narrow_width(), "dt");
    io.ddown = floats(ddown, u->down.factor_size(), "ddown");
  }
  on(machine).input_backward(p, u ? &u->update : nullptr, io, machine.second);
}

void output_backward(const Machine& machine, const std::optional<ScalingArguments>& scaling,
                     const std::optional<UpdateArguments>& update, const Described& dy, const Described& scaled,
                     const Described& dt, const Described& dcore, const Described& dup) {
  OutputBackward io{required(dy, kAny, kAny, "dy"), {}, {}, nullptr, nullptr};
  const Index rows = io.dy.rows, columns = io.dy.columns;
  require(scaled || !scaling, "scaled");
  io.scaled = optional(scaled, rows, columns, "scaled");
  std::optional<OwnedUpdate> u;
  if (update) {
    u.emplace(*update, rows, kAny, columns);
    require(u->update.core || !dcore, "dcore");
    io.dt = required(dt, rows, u->down.narrow_width(), "dt");
    io.dcore = floats(dcore, u->core_size(), "dcore");
    io.dup = floats(dup, u->up.factor_size(), "dup");
  }
  on(machine).output_backward(make_scaling(scaling, rows, columns), u ? &u->update : nullptr, io, machine.second);
}

// Owns the sites that its `Gathered` points to. The caller keeps the directory and its banks alive.
struct OwnedGathered {
  std::vector<Site> sites;
  Gathered gathered;

  OwnedGathered(const GatheredArguments& given, Index rows, Index in_width, Index out_width) {
    const auto& [directory, run_count, rows_per_share, site_limit, listed, narrow] = given;
    const Run* runs = reinterpret_cast<const Run*>(directory);
    require(run_count > 0 && runs[run_count - 1].end * rows_per_share == rows && !listed.empty(), "runs");
    const Matrix t = required(narrow, rows, kAny, "t");
    const Index depth = t.columns / listed.size();
    require(out_width == kAny || t.type == Type::f32, "t");
    for (const auto& [number, column] : listed) {
      require(number >= 0 && number < site_limit && column >= 0, "site");
      sites.push_back({number, column});
      for (const Run* run = runs; run < runs + run_count; ++run) {
        for (const DownRecord& down : run->downs(number))
          require(down.slot + down.rank <= depth && (in_width == kAny || down.start + down.span <= in_width), "down record");
        for (const UpRecord& up : run->ups(number))
          require(up.slot + up.depth <= depth && (out_width == kAny || column + up.column + up.width <= out_width), "up record");
      }
    }
    gathered = {runs, run_count, rows_per_share, sites.data(), Index(sites.size()), depth, t};
  }
  OwnedGathered(const OwnedGathered&) = delete;
};

void shrink(const Machine& machine, const PrologueArguments& prologue, const GatheredArguments& gathered, const Described& z) {
  const Prologue p = make_prologue(prologue);
  const OwnedGathered owned(gathered, p.x.rows, z_width(p), kAny);
  on(machine).shrink(p, owned.gathered, optional(z, p.x.rows, z_width(p), "z"), machine.second);
}

// narrow_b factor_b^T for each block of the output.
void append_low_rank(std::vector<Term>& terms, Matrix narrow, const Side& s) {
  narrow.columns = s.rank;
  for (Index b = 0; b < s.count && narrow.data; ++b, narrow.data += s.rank * (narrow.type == Type::f32 ? 4 : 2)) {
    char* factor = reinterpret_cast<char*>(const_cast<float*>(s.factor + s.per_block * b * s.block * s.rank));
    terms.push_back({narrow, {factor, Type::f32, s.rank, s.blocks[b].width, 1, s.rank}, s.blocks[b].column});
  }
}

void gemm(const Machine& machine, const Described& output, const std::vector<TermArguments>& products,
          const std::optional<std::pair<Described, SideArguments>>& low_rank, const EpilogueArguments& epilogue,
          bool in_bf16, const std::optional<GatheredArguments>& gathered) {
  const Matrix out = required(output, kAny, kAny, "out");
  std::vector<Term> terms;
  for (const auto& [left, right, column] : products) {
    const Matrix a = operand(left, out.rows, kAny, "left operand"), b = operand(right, a.columns, kAny, "right operand");
    require(column >= 0 && column + b.columns <= out.columns, "right operand");
    terms.push_back({a, b, column});
  }
  if (low_rank) {
    const OwnedSide owned(low_rank->second, out.columns);
    append_low_rank(terms, required(low_rank->first, out.rows, owned.narrow_width(), "narrow"), owned.side);
  }
  std::optional<OwnedGathered> mixed;
  if (gathered) mixed.emplace(*gathered, out.rows, kAny, out.columns);
  const auto& [start, bias, scaling, residual] = epilogue;
  on(machine).gemm({out, terms.data(), Index(terms.size()), in_bf16, optional(start, out.rows, out.columns, "start"),
                    optional(bias, 1, out.columns, "bias"), make_scaling(scaling, out.rows, out.columns),
                    optional(residual, out.rows, out.columns, "residual"), mixed ? &mixed->gathered : nullptr},
                   machine.second);
}

// y += the update on x, with no dropout and nothing kept for a backward pass.
// h = scale * (x down) core
void into_rank_space(const Machine& machine, const Matrix& x, const SideArguments& down_side, const Described& core,
                     const Side& up, float scale, const Matrix& h) {
  if (!core && std::get<1>(down_side) == x.columns) {  // LoRA's, which is stored transposed
    const Term term{x, operand(std::get<0>(down_side), x.columns, h.columns, "factor"), 0};
    return on(machine).gemm({h, &term, 1, false, {}, {}, {scale, {}, {}, nullptr, 1}, {}}, 1);
  }
  const OwnedSide down(down_side, x.columns);
  const Index width = down.narrow_width();
  require(core || width == h.columns, "ranks");
  std::vector<float> narrow(x.rows * width);
  const Matrix t{reinterpret_cast<char*>(narrow.data()), Type::f32, x.rows, width, width, 1};
  const Update update{down.side, up, floats(core, width * h.columns, "core"), {}, scale, t, h};
  on(machine).input_forward({x, {}, {}, 0, nullptr, Activation::none, false, false}, &update, {}, machine.second);
}

void add_update(const Machine& machine, const Described& output, const Described& input, const SideArguments& down_side,
                const Described& core, const SideArguments& up_side, float scale, const Described& weight,
                const Described& bias) {
  const Matrix x = required(input, kAny, kAny, "x"), y = required(output, x.rows, kAny, "y");
  const OwnedSide up(up_side, y.columns);
  const Index width = up.narrow_width();
  std::vector<float> narrow(x.rows * width);
  const Matrix h{reinterpret_cast<char*>(narrow.data()), Type::f32, x.rows, width, width, 1};
  into_rank_space(machine, x, down_side, core, up.side, scale, h);
  std::vector<Term> terms;
  if (weight) terms.push_back({x, operand(weight, x.columns, y.columns, "weight"), 0});
  append_low_rank(terms, h, up.side);
  on(machine).gemm({y, terms.data(), Index(terms.size()), weight && x.type == Type::bf16, weight ? Matrix{} : y,
                    optional(bias, 1, y.columns, "bias"), make_scaling({}, y.rows, y.columns), {}},
                   machine.second);
}

Attention make_attention(const AttentionArguments& given) {
  const auto& [q, k, v, batch, heads, queries, scale, causal, mask, keep, keep_scale] = given;
  Attention a{required(q, kAny, kAny, "q"), {}, {}, batch, heads, queries, scale, causal, {}, 0, 0, {}, keep_scale};
  a.k = required(k, kAny, a.q.columns, "k");
  a.v = required(v, a.k.rows, a.q.columns, "v");
  require(batch > 0 && a.q.rows % batch == 0 && a.k.rows > 0 && a.k.rows % batch == 0, "batch");
  require(heads > 0 && a.q.columns > 0 && a.q.columns % heads == 0, "heads");
  require(queries > 0 && queries <= a.q.rows / batch, "queries");
  if (mask) {
    a.mask = any_matrix(std::get<0>(*mask), queries, a.k.rows / batch, "mask");
    require(a.mask.column_stride == 1, "mask");
    a.mask_batch_stride = std::get<1>(*mask), a.mask_head_stride = std::get<2>(*mask);
  }
  a.keep = flags(keep, batch * heads * queries, a.k.rows / batch, "keep");
  return a;
}

void attention_forward(const Machine& machine, const AttentionArguments& attention, const Described& out) {
  const Attention a = make_attention(attention);
  on(machine).attention_forward(a, required(out, a.batch * a.queries, a.q.columns, "out"), machine.second);
}

void attention_backward(const Machine& machine, const AttentionArguments& attention, const Described& dout,
                        const Described& dq, const Described& dk, const Described& dv) {
  const Attention a = make_attention(attention);
  const Index width = a.q.columns;
  const AttentionBackward io{required(dout, a.batch * a.queries, width, "dout"), required(dq, a.q.rows, width, "dq"),
                             required(dk, a.k.rows, width, "dk"), required(dv, a.k.rows, width, "dv")};
  on(machine).attention_backward(a, io, machine.second);
}

Pfa make_pfa(const PfaArguments& given) {
  const auto& [tokens, frames, keys, text, mask, inverse_temperature, mean, weights] = given;
  const Matrix shape = required(weights, kAny, kAny, "weights");
  const Index batch = shape.rows, count = shape.columns;
  require(count > 0 && tokens > 0, "frame shape");
  const Matrix texts = required(text, batch, kAny, "text");
  return {batch, count, tokens, required(frames, batch * count * tokens, kAny, "frames"),
          required(keys, batch * count, texts.columns, "keys"), texts, flags(mask, 1, batch * count, "mask"),
          inverse_temperature, mean, floats(weights, batch * count, "weights")};
}

void pfa_forward(const Machine& machine, const PfaArguments& pfa, const Described& out) {
  const Pfa p = make_pfa(pfa);
  on(machine).pfa_forward(p, required(out, p.frames.rows, p.frames.columns, "out"), machine.second);
}

void pfa_backward(const Machine& machine, const PfaArguments& pfa, const Described& dout, const Described& dweights,
                  const Described& dframes, const Described& dkeys, const Described& dtext) {
  const Pfa p = make_pfa(pfa);
  const PfaBackward io{required(dout, p.frames.rows, p.frames.columns, "dout"),
                       optional(dframes, p.frames.rows, p.frames.columns, "dframes"),
                       floats(dweights, p.batch * p.count, "dweights"),
                       optional(dkeys, p.keys.rows, p.keys.columns, "dkeys"),
                       floats(dtext, p.batch * p.text.columns, "dtext")};
  on(machine).pfa_backward(p, io, machine.second);
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  using py::arg;
  const py::call_guard<py::gil_scoped_release> unlocked;
  m.def("supported_levels", supported_levels);
  m.def("cpu_kind", cpu_kind);
  m.def("input_forward", input_forward, unlocked);
  m.def("input_backward", input_backward, unlocked, arg(), arg(), arg(), arg("dz"), arg("dt"), arg("addend"), arg("dx"),
        arg("ddown"));
  m.def("output_backward", output_backward, unlocked, arg(), arg(), arg(), arg("dy"), arg("scaled"), arg("dt"),
        arg("dcore"), arg("dup"));
  m.def("shrink", shrink, unlocked);
  m.def("gemm", gemm, unlocked, arg(), arg(), arg(), arg(), arg(), arg(), arg("gathered") = py::none());
  m.def("add_update", add_update, unlocked);
  m.def("attention_forward", attention_forward, unlocked);
  m.def("attention_backward", attention_backward, unlocked);
  m.def("pfa_forward", pfa_forward, unlocked);
  m.def("pfa_backward", pfa_backward, unlocked);
}
