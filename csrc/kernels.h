// What the bindings hand to the kernels. Every array is dense, row-major and fp32; null means absent.
#pragma once

#include <cstdint>

namespace pyfact {

using Index = std::int64_t;

constexpr int kMaxParts = 3;

enum class Prologue { none, gelu, layer_norm };

// One side of a FacT layer: `width` features, cut into blocks that each meet a [block, rank] factor.
struct Side {
  const float* factor;  // [block, rank], or [blocks, block, rank] if per_block
  Index width, blocks, rank;
  bool per_block;
};

struct Fact {
  Index rows, block;
  Side in, out;
  int parts;                 // the output is one array, or one array per block
  const float* core;         // [out.blocks, in.blocks, in.rank, out.rank]; null is the identity
  const std::uint8_t* keep;  // [rows, out.blocks * out.rank]
  float scale;
  const float* x;
  Prologue prologue;
  const float *gamma, *beta;
  float* stats;  // [rows, 2]: LayerNorm's mean and reciprocal deviation
  float *t, *h;  // the rank-wide activations before and after the core
};

struct FactForward {
  float eps;
  float* z;  // the prologue's output
  float* y[kMaxParts];
  const float* bias[kMaxParts];
  const float* residual;
};

struct FactBackward {
  const float* dy[kMaxParts];
  float* dx;  // holds dy W on entry
  float *ddown, *dcore, *dup;
};

struct DenseWeight {
  Index rows, columns, block, r1, r2;
  float scale;
  const float *weight, *u, *core, *v;
};

struct Rows {
  Index rows, width;
};

struct Pfa {
  Index batch, count, tokens, width, key_width;
  const float* frames;
  const float* keys;  // null: each frame's own CLS token is scored
  const float* text;
  const std::uint8_t* mask;
  float inverse_temperature;
  bool mean;
  float* weights;
};

struct PfaBackward {
  const float *dout, *dweights;
  float *dframes, *dkeys, *dtext;
};

#define PYFACT_DECLARE_KERNELS(level)                                                                             \
  namespace level {                                                                                               \
  void fact_forward(const Fact&, const FactForward&, int threads);                                                \
  void fact_backward(const Fact&, const FactBackward&, int threads);                                              \
  void dense_weight(const DenseWeight&, float* out, int threads);                                                 \
  void activate(Rows, float* pre, const float* bias, bool gelu, float* hidden, int threads);                      \
  void activate_backward(Rows, float* grad, const float* pre, bool gelu, float scale, float* dbias, int threads); \
  void seed_output(Rows, const float* residual, const float* bias, float scale, float* y, int threads);           \
  void seed_gradient(Rows, const float* dy, float scale, float* dx, float* dbias, int threads);                   \
  void pfa_forward(const Pfa&, float* out, int threads);                                                          \
  void pfa_backward(const Pfa&, const PfaBackward&, int threads);                                                 \
  }

PYFACT_DECLARE_KERNELS(portable)
PYFACT_DECLARE_KERNELS(avx2)
PYFACT_DECLARE_KERNELS(avx512)

}  // namespace pyfact
