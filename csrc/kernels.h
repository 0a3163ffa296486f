// What the bindings hand to the kernels. A null pointer means absent.
#pragma once

#include <cstdint>

namespace pyfact {

using Index = std::int64_t;

enum class Type { f32, bf16, f16, flag };

// Strides count elements. Only a GEMM's operands may have a column stride other than 1.
struct Matrix {
  char* data = nullptr;
  Type type = Type::f32;
  Index rows = 0, columns = 0, row_stride = 0, column_stride = 1;
};

enum class Activation { none, relu, gelu, gelu_tanh, quick_gelu, silu };

// z = LayerNorm(x), RMSNorm(x), act(x), act(left half of x) * right half of x, or x.
struct Prologue {
  Matrix x;
  Matrix gamma, beta;
  float eps;
  float* stats;  // [rows, 2]: LayerNorm's mean and reciprocal deviation
  Activation activation;
  bool gated;
  bool rms;  // the norm takes the mean to be 0
};

// What multiplies a product on its way out.
struct Scaling {
  float factor;
  Matrix gain;               // [1, columns]
  Matrix keep;               // [rows, columns] flags
  const float* sample_gain;  // one for each `rows_per_sample` rows
  Index rows_per_sample;
};

// Columns of a wide array that meet one [block, rank] factor.
struct Block {
  Index column, width;
};

struct Side {
  const float* factor;  // [block, rank], or [count, block, rank] if per_block
  bool per_block;
  Index block, rank;
  const Block* blocks;
  Index count;
};

// t_a = z_a down_a;  h = scale * keep * (t core);  output block b gains h_b up_b^T
struct Update {
  Side down, up;
  const float* core;  // [up.count, down.count, down.rank, up.rank]; null is the identity
  Matrix keep;
  float scale;
  Matrix t, h;
};

struct OutputBackward {
  Matrix dy, scaled;  // `scaled` receives dy times the scaling
  Matrix dt;
  float *dcore, *dup;
};

struct InputBackward {
  Matrix dz, dt, addend;
  Matrix dx;  // may be dz itself
  float* ddown;
};

// One adapter's steps at one site of a model, as pyfact/backends/bank.py writes them.
// A factor is its offset among the adapter's values, or 0 for none.
// t[:, slot:] = act(x[:, start:] weight^T + bias)
struct DownRecord {
  std::int32_t start, span, slot, rank, weight, bias, activation;
};

// y[:, column:] += t[:, slot:] core weight + bias
struct UpRecord {
  std::int32_t column, width, slot, depth, rank, core, weight, bias;
};

// Always inlined, so that no level shares another's copy of it.
#define PYFACT_SHARED inline __attribute__((always_inline))

template <class Record>
struct Records {
  const std::int32_t *table, *entry;
  PYFACT_SHARED const Record* begin() const { return reinterpret_cast<const Record*>(table + entry[0]); }
  PYFACT_SHARED const Record* end() const { return begin() + entry[1]; }
};

// Shares of the rows that have one adapter.
struct Run {
  const std::int32_t* table;
  const float* values;
  Index begin, end;
  PYFACT_SHARED Records<DownRecord> downs(Index site) const { return {table, table + 4 * site}; }
  PYFACT_SHARED Records<UpRecord> ups(Index site) const { return {table, table + 4 * site + 2}; }
};

struct Site {
  Index number, column;
};

// A mixed batch at sites that read one x. Each site has `depth` columns of t.
struct Gathered {
  const Run* runs;
  Index run_count, rows_per_share;
  const Site* sites;
  Index site_count, depth;
  Matrix t;
};

// Adds a b to the output's columns from `column` on.
struct Term {
  Matrix a, b;
  Index column;
};

// out = residual + scaling * (start + the terms + the gathered updates + bias)
struct Gemm {
  Matrix out;
  const Term* terms;
  Index term_count;
  bool in_bf16;  // operands may be rounded to bf16; sums stay fp32
  Matrix start;  // may be `out` itself
  Matrix bias;
  Scaling scaling;
  Matrix residual;
  const Gathered* gathered = nullptr;
};

// Rows are batch x tokens, and columns heads x head width. Only the first `queries` tokens of a sample attend.
struct Attention {
  Matrix q, k, v;
  Index batch, heads, queries;
  float scale;
  bool causal;
  Matrix mask;  // [queries, keys] of the first sample and head: flags that allow, or numbers to add
  Index mask_batch_stride, mask_head_stride;
  Matrix keep;  // [batch x heads x queries, keys] flags
  float keep_scale;
};

struct AttentionBackward {
  Matrix dout, dq, dk, dv;
};

struct Pfa {
  Index batch, count, tokens;
  Matrix frames;  // a row for each token
  Matrix keys;    // a row for each frame
  Matrix text, mask;
  float inverse_temperature;
  bool mean;
  float* weights;
};

struct PfaBackward {
  Matrix dout, dframes;
  const float* dweights;
  Matrix dkeys;  // added to: it may be the CLS rows of dframes
  float* dtext;
};

// One SIMD level's kernels. Each takes the number of threads last.
struct Kernels {
  void (*input_forward)(const Prologue&, const Update*, Matrix z, int);
  void (*input_backward)(const Prologue&, const Update*, const InputBackward&, int);
  void (*output_backward)(const Scaling&, const Update*, const OutputBackward&, int);
  void (*shrink)(const Prologue&, const Gathered&, Matrix z, int);
  void (*gemm)(const Gemm&, int);
  void (*attention_forward)(const Attention&, Matrix out, int);
  void (*attention_backward)(const Attention&, const AttentionBackward&, int);
  void (*pfa_forward)(const Pfa&, Matrix out, int);
  void (*pfa_backward)(const Pfa&, const PfaBackward&, int);
};

#define PYFACT_DECLARE_KERNELS(level)                                                                        \
  namespace level {                                                                                          \
  void input_forward(const Prologue&, const Update*, Matrix, int);                                           \
  void input_backward(const Prologue&, const Update*, const InputBackward&, int);                            \
  void output_backward(const Scaling&, const Update*, const OutputBackward&, int);                           \
  void shrink(const Prologue&, const Gathered&, Matrix, int);                                                \
  void gemm(const Gemm&, int);                                                                               \
  void attention_forward(const Attention&, Matrix, int);                                                     \
  void attention_backward(const Attention&, const AttentionBackward&, int);                                  \
  void pfa_forward(const Pfa&, Matrix, int);                                                                 \
  void pfa_backward(const Pfa&, const PfaBackward&, int);                                                    \
  constexpr Kernels kernels{input_forward,     input_backward,     output_backward, shrink, gemm,            \
                            attention_forward, attention_backward, pfa_forward,     pfa_backward};           \
  }

PYFACT_DECLARE_KERNELS(portable)
#ifdef __x86_64__
PYFACT_DECLARE_KERNELS(avx2)
PYFACT_DECLARE_KERNELS(avx512)
PYFACT_DECLARE_KERNELS(avx512_bf16)
PYFACT_DECLARE_KERNELS(amx)
#endif

}  // namespace pyfact
