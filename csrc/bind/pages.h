// A step's activations are fresh memory, since malloc gives its heap back between steps. In pages of 4 KB, faulting
// them in takes about a tenth of a step in int8.
#pragma once

#include <sys/mman.h>

#include "operands.h"

namespace pyfact::bind {

// For a matrix that is about to be written whole. It is advice: a kernel without huge pages declines it.
inline Matrix in_huge_pages(const Matrix& m) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kPage = 2 << 20;
  const auto address = reinterpret_cast<std::uintptr_t>(m.data);
  const std::uintptr_t begin = (address + kPage - 1) / kPage * kPage;
  const std::uintptr_t end = (address + m.rows * m.columns * size_of(m.type)) / kPage * kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  return m;
}

}  // namespace pyfact::bind
