// The SIMD levels. Every kernel is compiled once for each, into a namespace of the level's name.
// A level is a header in this folder, a test in levels.cpp, its flags in setup.py, and its name here.
#pragma once

// The widest comes last.
#ifdef __x86_64__
#define PYFACT_EACH_LEVEL(apply, ...) \
  apply(portable, __VA_ARGS__)        \
  apply(avx2, __VA_ARGS__)            \
  apply(avx512, __VA_ARGS__)          \
  apply(avx512_vnni, __VA_ARGS__)     \
  apply(avx512_bf16, __VA_ARGS__)     \
  apply(amx, __VA_ARGS__)
#else
#define PYFACT_EACH_LEVEL(apply, ...) apply(portable, __VA_ARGS__)
#endif

#define PYFACT_COUNT_LEVEL(level, ...) +1
#define PYFACT_ADDRESS_AT_LEVEL(level, name) level::name,
#define PYFACT_DECLARE_AT_LEVEL(level, name, ...) \
  namespace level {                               \
  void name(__VA_ARGS__, int threads);            \
  }

// Declares a kernel at every level, and `kernels::name`, which holds them by the level's number.
#define PYFACT_KERNEL(name, ...)                                                                \
  PYFACT_EACH_LEVEL(PYFACT_DECLARE_AT_LEVEL, name, __VA_ARGS__)                                 \
  namespace kernels {                                                                           \
  constexpr void (*name[])(__VA_ARGS__, int){PYFACT_EACH_LEVEL(PYFACT_ADDRESS_AT_LEVEL, name)}; \
  }

namespace pyfact {

constexpr int kLevelCount = PYFACT_EACH_LEVEL(PYFACT_COUNT_LEVEL, );

const char* level_name(int level);
bool cpu_runs(int level);

// As far as the choice of GEMM needs to know.
const char* cpu_kind();

}  // namespace pyfact
