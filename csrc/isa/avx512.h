// AVX-512 F, DQ, VL and BW.
#pragma once

#include "isa/parts/avx512_vectors.h"
#include "isa/parts/widened_bf16.h"
#include "isa/parts/widened_int8.h"

namespace pyfact::PYFACT_LEVEL {

PYFACT_INLINE void release_registers() {}

}  // namespace pyfact::PYFACT_LEVEL
