// bf16 on a CPU that has no instruction for it.
#pragma once

#include "isa/parts/dot.h"

namespace pyfact::PYFACT_LEVEL {

PYFACT_INLINE Halves to_bf16(Vec v) {
  const Bits bits = (Bits)v;
  const Bits rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(v == v ? rounded : Bits{} + 0x7fc0, Halves);
}

using Bf16 = F32;  // its operands are widened as they are packed

}  // namespace pyfact::PYFACT_LEVEL
