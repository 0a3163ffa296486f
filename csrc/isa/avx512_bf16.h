// AVX-512 with products in bf16 and int8.
#pragma once

#include "isa/parts/avx512_vectors.h"
#include "isa/parts/native_bf16.h"
#include "isa/parts/native_int8.h"

namespace pyfact::PYFACT_LEVEL {

using Bf16 = VectorBf16;
using Int8 = VectorInt8;

PYFACT_INLINE void release_registers() {}

}  // namespace pyfact::PYFACT_LEVEL
