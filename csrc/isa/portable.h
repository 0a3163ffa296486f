// Any CPU, by the compiler's own vectors.
#pragma once

// With more lanes it runs a wider level's tiling on any CPU, as tools/sanitize.py does.
#ifndef PYFACT_PORTABLE_LANES
#define PYFACT_PORTABLE_LANES 4
#endif

#define PYFACT_LANES PYFACT_PORTABLE_LANES
#include "isa/parts/vectors.h"
#include "isa/parts/widened_bf16.h"

namespace pyfact::PYFACT_LEVEL {

PYFACT_INLINE Vec load(const float* p, Index n = kLanes) { return load_bytes<Vec>(p, n * sizeof(float)); }
PYFACT_INLINE void store(float* p, Vec v, Index n = kLanes) { store_bytes(p, v, n * sizeof(float)); }

PYFACT_INLINE void stream(float* p, Vec v) { store(p, v); }
PYFACT_INLINE void drain() {}

PYFACT_INLINE Bits widen(Halves halves) { return __builtin_convertvector(halves, Bits); }
PYFACT_INLINE Bits widen(Bytes bytes) { return __builtin_convertvector(bytes, Bits); }

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
PYFACT_INLINE Bytes to_int8(Vec v) { return __builtin_convertvector((Bits)(v + 12582912.f), Bytes); }

// A product of two bytes fits in 16 bits.
PYFACT_INLINE Ints multiply_pairs(Shorts a, Shorts b) {
  const Bits products = (Bits)(a * b);
  return ((Ints)(products << 16) >> 16) + ((Ints)products >> 16);
}

PYFACT_INLINE Vec from_f16(Halves halves) {
  const Bits bits = widen(halves);
  const Bits size = (bits & 0x7fff) << 13;
  const Bits moved = size >= 0x0f800000 ? size | 0x7f800000 : (Bits)((Vec)size * 0x1p112f);
  return (Vec)(moved | (bits & 0x8000) << 16);
}

PYFACT_INLINE Halves to_f16(Vec v) {
  const Bits size = (Bits)v & 0x7fffffff;
  const Bits normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits tiny = (Bits)((Vec)size + 0.5f) - 0x3f000000;  // the sum rounds to fp16's smallest step
  const Bits huge = size > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  const Bits half = size >= 0x47800000 ? huge : size < 0x38800000 ? tiny : normal;
  return __builtin_convertvector(half | ((Bits)v >> 16 & 0x8000), Halves);
}

PYFACT_INLINE void release_registers() {}

}  // namespace pyfact::PYFACT_LEVEL

#include "isa/parts/widened_int8.h"  // it builds on the above
