// Threads and their memory. Work is split statically and summed in thread order, so runs repeat bit for bit.
#pragma once

#include <omp.h>

#include <new>

#include "isa/current.h"

namespace pyfact::PYFACT_LEVEL {

// Cache-line aligned floats: `copies` slices of `size`, each followed by a vector that may be read.
// Allocate outside parallel regions, as this throws.
class Buffer {
 public:
  explicit Buffer(Index size, Index copies = 1) : stride_(round_up(size, 16) + 16), copies_(copies) {
    data_ = static_cast<float*>(operator new(stride_ * copies * sizeof(float), kAlignment));
  }
  ~Buffer() { operator delete(data_, kAlignment); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  float* operator[](Index copy) const { return data_ + copy * stride_; }

 protected:
  static constexpr std::align_val_t kAlignment{64};
  float* data_;
  Index stride_, copies_;
};

class ZeroedBuffer : public Buffer {
 public:
  explicit ZeroedBuffer(Index size, Index copies = 1) : Buffer(size, copies) {
    std::memset(data_, 0, stride_ * copies * sizeof(float));
  }

  // Adds every slice into the first, and returns it.
  const float* total() const {
    for (Index copy = 1; copy < copies_; ++copy)
      for (Index i = 0; i < stride_; ++i) data_[i] += data_[copy * stride_ + i];
    return data_;
  }
};

// Waking a thread costs more than a few thousand floats do.
inline int threads_for(Index floats, int threads) { return int(min(threads, 1 + floats / 16384)); }

// Calls body(thread, begin, end) on one contiguous share of [0, count) per thread.
template <class Body>
void parallel(Index count, int threads, Body body) {
  const auto take_share = [&](Index thread, Index team) {
    body(thread, count * thread / team, count * (thread + 1) / team);
    release_registers();
  };
  if (threads == 1) return take_share(0, 1);
#pragma omp parallel num_threads(threads)
  take_share(omp_get_thread_num(), omp_get_num_threads());
}

}  // namespace pyfact::PYFACT_LEVEL
