// AVX-512 VNNI's product of bytes.
#pragma once

#include "isa/parts/avx512_vectors.h"
#include "isa/parts/shifted_bytes.h"

namespace pyfact::PYFACT_LEVEL {

struct VectorInt8 : ShiftedBytes {
  // Around the intrinsic, GCC copies each sum to another register and back.
  static PYFACT_INLINE Sums multiply_add(Vec a, Vec b, Sums sums) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(b), "v"(a));
    return sums;
  }
};

}  // namespace pyfact::PYFACT_LEVEL
