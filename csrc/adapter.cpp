// What lies between UniAdapter's GEMMs. The only full-width step is to start the array that a GEMM accumulates onto.
#include "parallel.h"

namespace pyfact::PYFACT_LEVEL {
namespace {

// Runs body(offset, column, lanes) on every vector, and writes `scale` times the column sums of its results.
template <class Body>
void for_all(Rows shape, int threads, float* column_sums, float scale, Body body) {
  threads = threads_for(shape.rows * shape.width, threads);
  const Buffer sums(column_sums ? shape.width : 0, threads);
  parallel(shape.rows, threads, [&](Index thread, Index begin, Index end) {
    float* mine = column_sums ? sums[thread] : nullptr;
    const Index width = shape.width;
    const Body local = body;  // a private copy, which the stores cannot alias
    for (Index row = begin; row < end; ++row)
      for_vectors(width, PYFACT_LANES_BODY(i, n) {
        Vec value = local(row * width + i, i, n);
        if (mine) store(mine + i, load(mine + i, n) + value, n);
      });
  });
  if (!column_sums) return;
  const float* total = sums.total();
  for (Index i = 0; i < shape.width; ++i) column_sums[i] = scale * total[i];
}

#define PYFACT_ELEMENTWISE [=](Index at, Index column, Index n) __attribute__((always_inline))

}  // namespace

// pre += bias; hidden = act(pre). The two may be one array.
void activate(Rows shape, float* pre, const float* bias, bool use_gelu, float* hidden, int threads) {
  for_all(shape, threads, nullptr, 0, PYFACT_ELEMENTWISE {
    Vec value = load(pre + at, n);
    if (bias) value += load(bias + column, n);
    store(pre + at, value, n);
    store(hidden + at, use_gelu ? gelu(value).value : (value < 0.f ? Vec{} : value), n);
    return value;
  });
}

// grad *= scale * act'(pre); dbias = its column sums. For ReLU, `pre` may be the activation's output.
void activate_backward(Rows shape, float* grad, const float* pre, bool use_gelu, float scale, float* dbias,
                       int threads) {
  for_all(shape, threads, dbias, 1, PYFACT_ELEMENTWISE {
    Vec input = load(pre + at, n), value = load(grad + at, n) * scale;
    value = use_gelu ? value * gelu(input).slope : (input <= 0.f ? Vec{} : value);
    store(grad + at, value, n);
    return value;
  });
}

// y = residual + scale * bias
void seed_output(Rows shape, const float* residual, const float* bias, float scale, float* y, int threads) {
  for_all(shape, threads, nullptr, 0, PYFACT_ELEMENTWISE {
    Vec value = residual ? load(residual + at, n) : Vec{};
    if (bias) value += scale * load(bias + column, n);
    store(y + at, value, n);
    return value;
  });
}

// dx = dy; dbias = scale * the column sums of dy
void seed_gradient(Rows shape, const float* dy, float scale, float* dx, float* dbias, int threads) {
  for_all(shape, threads, dbias, scale, PYFACT_ELEMENTWISE {
    Vec value = load(dy + at, n);
    if (dx) store(dx + at, value, n);
    return value;
  });
}

}  // namespace pyfact::PYFACT_LEVEL
