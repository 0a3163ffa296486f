// What this CPU can run. It is compiled without any level's flags.
#include "isa/levels.h"

#include <sys/syscall.h>
#include <unistd.h>

namespace pyfact {
namespace {

bool has_portable() { return true; }

#ifdef __x86_64__
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
}

bool has_avx512_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }
bool has_avx512_bf16() { return has_avx512_vnni() && __builtin_cpu_supports("avx512bf16"); }

// Linux lends the tile registers only to a process that asks, and refuses where the CPU has none.
bool has_amx() {
#ifdef SYS_arch_prctl
  constexpr long kRequestPermission = 0x1023;
  constexpr long kTileData = 18;
  return has_avx512_bf16() && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

}  // namespace

#define PYFACT_NAME_OF_LEVEL(level, ...) #level,
#define PYFACT_TEST_FOR_LEVEL(level, ...) has_##level(),

const char* level_name(int level) {
  static const char* const names[] = {PYFACT_EACH_LEVEL(PYFACT_NAME_OF_LEVEL, )};
  return names[level];
}

bool cpu_runs(int level) {
  static const bool runs[] = {PYFACT_EACH_LEVEL(PYFACT_TEST_FOR_LEVEL, )};
  return runs[level];
}

const char* cpu_kind() {
#ifdef __x86_64__
  if (__builtin_cpu_is("amd")) return "amd";
#endif
  return "other";
}

}  // namespace pyfact
