// AVX-512, with products in bf16 and int8 on Intel's tile registers.
#pragma once

#include "isa/parts/amx_tile.h"
#include "isa/parts/avx512_vectors.h"
#include "isa/parts/native_bf16.h"
#include "isa/parts/native_int8.h"

namespace pyfact::PYFACT_LEVEL {

// A few rows are still multiplied in vectors.
struct Bf16 : VectorBf16 {
  using RegisterTile = AmxTile;

  // By the registers' numbers. GCC's intrinsic takes only literal ones.
  template <int Sum, int A, int B>
  static PYFACT_INLINE void multiply_add_registers() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sum), "i"(A), "i"(B));
  }
};

struct Int8 : VectorInt8 {
  using RegisterTile = AmxTile;

  // A signed left and an unsigned right, as in vectors.
  template <int Sum, int A, int B>
  static PYFACT_INLINE void multiply_add_registers() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sum), "i"(A), "i"(B));
  }
};

// Or every later context switch saves 8 KB of registers.
PYFACT_INLINE void release_registers() { _tile_release(); }

}  // namespace pyfact::PYFACT_LEVEL
