// Python's view of the kernels. Its records are the named tuples of backends/cpp/extension.py, field for field.
#include "bind/arguments.h"

namespace pyfact::bind {
namespace {

std::vector<std::string> supported_levels() {
  std::vector<std::string> names;
  for (int level = 0; level < kLevelCount; ++level)
    if (cpu_runs(level)) names.push_back(level_name(level));
  return names;
}

}  // namespace

// Adds the functions of bind/<op>.cpp.
#define PYFACT_BIND(op)           \
  void define_##op(py::module_&); \
  define_##op(module)

void define_all(py::module_& module) {
  module.def("supported_levels", supported_levels);
  module.def("cpu_kind", cpu_kind);
  PYFACT_BIND(attention);
  PYFACT_BIND(gathered);
  PYFACT_BIND(gemm);
  PYFACT_BIND(linear);
  PYFACT_BIND(linear_at_once);
  PYFACT_BIND(loss);
  PYFACT_BIND(pfa);
  PYFACT_BIND(rotary);
}

}  // namespace pyfact::bind

PYBIND11_MODULE(_C, module) { pyfact::bind::define_all(module); }
