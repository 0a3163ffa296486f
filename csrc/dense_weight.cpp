// out = weight + scale * V core^T U^T, block by block, in one pass over the weight.
#include "tile.h"

namespace pyfact::PYFACT_LEVEL {

void dense_weight(const DenseWeight& w, float* out, int threads) {
  const Index in_blocks = ceil_div(w.columns, w.block), slices = ceil_div(w.rows, w.block) * in_blocks;
  const Packed cores(slices, w.r2, w.r1,
                     [&](Index n, Index j, Index i) { return w.scale * w.core[(n * w.r1 + i) * w.r2 + j]; });
  const Packed u(1, w.r1, w.block, [&](Index, Index i, Index column) { return w.u[column * w.r1 + i]; });
  const Buffer left(w.block * w.r1);
  for (Index slice = 0; slice < slices; ++slice) {
    const Index row0 = slice / in_blocks * w.block, column0 = slice % in_blocks * w.block;
    const Index height = min(w.block, w.rows - row0), width = min(w.block, w.columns - column0);
    parallel(height, threads_for(height * width, threads), [&](Index, Index begin, Index end) {
      float* mine = left[0] + begin * w.r1;
      const Index at = (row0 + begin) * w.columns + column0;
      multiply(end - begin, w.r1, w.r2, {w.v + begin * w.r2, w.r2, 1}, cores[slice], {mine, w.r1});
      multiply(end - begin, width, w.r1, {mine, w.r1, 1}, u[0], {out + at, w.columns, w.weight + at});
    });
  }
}

}  // namespace pyfact::PYFACT_LEVEL
