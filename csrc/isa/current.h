// The header of the level that is being compiled: the build sets PYFACT_LEVEL. No file outside this folder tests the
// instruction set. Each level's header gives what is in parts/vectors.h and parts/dot.h, and:
//   load, store                  floats. Lanes past `n` read as zero and are not written.
//   stream, drain                a store that may bypass the caches, aligned to a vector; and the end of such stores
//   widen, from_f16              stored entries to whole lanes
//   to_bf16, to_f16, to_int8     to nearest, ties to even
//   Bf16, Int8                   the Dots for those types
//   release_registers            what a thread does when its share is done
// Kernels use no standard-library templates: the linker could share an AVX copy of one with the portable path.
#pragma once

#define PYFACT_QUOTE(path) #path
#define PYFACT_EXPAND_AND_QUOTE(path) PYFACT_QUOTE(path)

#include PYFACT_EXPAND_AND_QUOTE(isa/PYFACT_LEVEL.h)
