// Python's view of the kernels. Arrays arrive as (address, bytes), so that the extension need not link torch,
// and each is checked against the size that the kernel will touch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "kernels.h"

namespace py = pybind11;
using namespace pyfact;

namespace {

using Array = std::optional<std::pair<std::uintptr_t, Index>>;
using Arrays = std::vector<Array>;
using Name = const std::string&;

void require(bool holds, const char* what) {
  if (!holds) throw py::value_error(std::string("pyfact._C: bad ") + what);
}

template <class T = float>
T* optional(const Array& array, Index count, const char* name) {
  if (!array) return nullptr;
  require(count >= 0 && array->second == count * Index(sizeof(T)), name);
  return reinterpret_cast<T*>(array->first);
}

float* required(const Array& array, Index count, const char* name) {
  require(array.has_value(), name);
  return optional(array, count, name);
}

std::vector<std::string> supported_levels() {
  std::vector<std::string> found{"portable"};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    found.push_back("avx512");
#endif
  return found;
}

void check_level(Name level, int threads) {
  static const auto levels = supported_levels();
  require(std::find(levels.begin(), levels.end(), level) != levels.end(), "SIMD level");
  require(threads > 0, "thread count");
}

#ifdef __x86_64__
#define PYFACT_PICK(kernel) (level == "avx2" ? avx2::kernel : level == "avx512" ? avx512::kernel : portable::kernel)
#else
#define PYFACT_PICK(kernel) portable::kernel
#endif
#define PYFACT_RUN(kernel, ...) (check_level(level, threads), PYFACT_PICK(kernel)(__VA_ARGS__, threads))

Index factor_size(const Side& side, Index block) { return (side.per_block ? side.blocks : 1) * block * side.rank; }
Index core_size(const Fact& f) { return f.in.blocks * f.in.rank * f.out.blocks * f.out.rank; }
Index part_width(const Fact& f) { return f.out.width / f.parts; }

// A side arrives as (factor, width, rank, per_block).
Side make_side(const std::tuple<Array, Index, Index, bool>& given, Index block) {
  const auto& [factor, width, rank, per_block] = given;
  require(block > 0 && width > 0 && rank > 0, "width or rank");
  Side side{nullptr, width, (width + block - 1) / block, rank, per_block};
  side.factor = required(factor, factor_size(side, block), "factor");
  return side;
}

Fact make_fact(Index rows, Index block, const std::tuple<Array, Index, Index, bool>& in,
               const std::tuple<Array, Index, Index, bool>& out, int parts, Array core, Array keep, float scale,
               Array x, Name prologue, Array gamma, Array beta, Array stats, Array t, Array h) {
  Fact f{rows, block, make_side(in, block), make_side(out, block), parts};
  const Index t_width = f.in.blocks * f.in.rank, h_width = f.out.blocks * f.out.rank;
  require(parts == 1 || (parts <= kMaxParts && parts * block == f.out.width), "parts");
  require(core || t_width == h_width, "ranks");
  f.core = optional(core, core_size(f), "core");
  f.keep = optional<std::uint8_t>(keep, rows * h_width, "keep");
  f.scale = scale;
  f.x = required(x, rows * f.in.width, "x");
  f.prologue = prologue == "gelu" ? Prologue::gelu : prologue == "layer_norm" ? Prologue::layer_norm : Prologue::none;
  if (f.prologue == Prologue::layer_norm) {
    f.gamma = required(gamma, f.in.width, "gamma");
    f.beta = required(beta, f.in.width, "beta");
    f.stats = required(stats, 2 * rows, "stats");
  }
  if (core) f.t = required(t, rows * t_width, "t");
  f.h = required(h, rows * h_width, "h");
  return f;
}

void fact_forward(Name level, int threads, const Fact& f, float eps, Array z, Arrays ys, Arrays biases, Array residual) {
  require(int(ys.size()) == f.parts && ys.size() == biases.size() && (f.parts == 1 || !residual), "parts");
  FactForward io{eps};
  if (f.prologue != Prologue::none) io.z = required(z, f.rows * f.in.width, "z");
  for (int i = 0; i < f.parts; ++i) {
    io.y[i] = required(ys[i], f.rows * part_width(f), "y");
    io.bias[i] = optional(biases[i], part_width(f), "bias");
  }
  io.residual = optional(residual, f.rows * f.out.width, "residual");
  PYFACT_RUN(fact_forward, f, io);
}

void fact_backward(Name level, int threads, const Fact& f, Arrays dys, Array dx, Array ddown, Array dcore, Array dup) {
  require(int(dys.size()) == f.parts && (f.core || !dcore), "parts");
  FactBackward io{};
  for (int i = 0; i < f.parts; ++i) io.dy[i] = required(dys[i], f.rows * part_width(f), "dy");
  io.dx = optional(dx, f.rows * f.in.width, "dx");
  io.ddown = optional(ddown, factor_size(f.in, f.block), "ddown");
  io.dcore = optional(dcore, core_size(f), "dcore");
  io.dup = optional(dup, factor_size(f.out, f.block), "dup");
  PYFACT_RUN(fact_backward, f, io);
}

void dense_weight(Name level, int threads, Index rows, Index columns, Index block, Index r1, Index r2, float scale,
                  Array weight, Array u, Array core, Array v, Array out) {
  require(rows > 0 && columns > 0 && block > 0 && r1 > 0 && r2 > 0, "width or rank");
  const Index slices = (rows + block - 1) / block * ((columns + block - 1) / block);
  const DenseWeight w{rows, columns, block, r1, r2, scale, required(weight, rows * columns, "weight"),
                      required(u, block * r1, "u"), required(core, slices * r1 * r2, "core"),
                      required(v, block * r2, "v")};
  PYFACT_RUN(dense_weight, w, required(out, rows * columns, "out"));
}

void activate(Name level, int threads, Index rows, Index width, Array pre, Array bias, bool gelu, Array hidden) {
  PYFACT_RUN(activate, {rows, width}, required(pre, rows * width, "pre"), optional(bias, width, "bias"), gelu,
             required(hidden, rows * width, "hidden"));
}

void activate_backward(Name level, int threads, Index rows, Index width, Array grad, Array pre, bool gelu, float scale,
                       Array dbias) {
  PYFACT_RUN(activate_backward, {rows, width}, required(grad, rows * width, "grad"), required(pre, rows * width, "pre"),
             gelu, scale, optional(dbias, width, "dbias"));
}

void seed_output(Name level, int threads, Index rows, Index width, Array residual, Array bias, float scale, Array y) {
  PYFACT_RUN(seed_output, {rows, width}, optional(residual, rows * width, "residual"), optional(bias, width, "bias"),
             scale, required(y, rows * width, "y"));
}

void seed_gradient(Name level, int threads, Index rows, Index width, Array dy, float scale, Array dx, Array dbias) {
  PYFACT_RUN(seed_gradient, {rows, width}, required(dy, rows * width, "dy"), scale, optional(dx, rows * width, "dx"),
             optional(dbias, width, "dbias"));
}

Index frames_size(const Pfa& p) { return p.batch * p.count * p.tokens * p.width; }

Pfa make_pfa(Index batch, Index count, Index tokens, Index width, Index key_width, Array frames, Array keys, Array text,
             Array mask, float inverse_temperature, bool mean, Array weights) {
  require(count > 0 && tokens > 0 && width > 0 && key_width > 0 && (keys || key_width == width), "frame shape");
  Pfa p{batch, count, tokens, width, key_width};
  p.frames = required(frames, frames_size(p), "frames");
  p.keys = optional(keys, batch * count * key_width, "keys");
  p.text = required(text, batch * key_width, "text");
  p.mask = optional<std::uint8_t>(mask, batch * count, "mask");
  p.inverse_temperature = inverse_temperature;
  p.mean = mean;
  p.weights = required(weights, batch * count, "weights");
  return p;
}

void pfa_forward(Name level, int threads, const Pfa& p, Array out) {
  PYFACT_RUN(pfa_forward, p, required(out, frames_size(p), "out"));
}

void pfa_backward(Name level, int threads, const Pfa& p, Array dout, Array dweights, Array dframes, Array dkeys,
                  Array dtext) {
  const PfaBackward io{required(dout, frames_size(p), "dout"), optional(dweights, p.batch * p.count, "dweights"),
                       optional(dframes, frames_size(p), "dframes"),
                       optional(dkeys, p.batch * p.count * p.key_width, "dkeys"),
                       optional(dtext, p.batch * p.key_width, "dtext")};
  PYFACT_RUN(pfa_backward, p, io);
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  const py::call_guard<py::gil_scoped_release> unlocked;
  m.def("supported_levels", supported_levels);
  py::class_<Fact>(m, "Fact").def(py::init(&make_fact));
  py::class_<Pfa>(m, "Pfa").def(py::init(&make_pfa));
  m.def("fact_forward", fact_forward, unlocked);
  m.def("fact_backward", fact_backward, unlocked);
  m.def("dense_weight", dense_weight, unlocked);
  m.def("activate", activate, unlocked);
  m.def("activate_backward", activate_backward, unlocked);
  m.def("seed_output", seed_output, unlocked);
  m.def("seed_gradient", seed_gradient, unlocked);
  m.def("pfa_forward", pfa_forward, unlocked);
  m.def("pfa_backward", pfa_backward, unlocked);
}
