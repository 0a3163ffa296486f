// AVX-512 with products in int8, as on Intel's Cascade Lake and Ice Lake.
#pragma once

#include "isa/parts/avx512_vectors.h"
#include "isa/parts/native_int8.h"
#include "isa/parts/widened_bf16.h"

namespace pyfact::PYFACT_LEVEL {

using Int8 = VectorInt8;

PYFACT_INLINE void release_registers() {}

}  // namespace pyfact::PYFACT_LEVEL
