#include "ops/gathered.h"

#include "bind/records.h"

namespace pyfact::bind {
namespace {

void shrink(const Machine& machine, const PrologueArguments& prologue, const GatheredArguments& gathered,
            const GemmInputArguments& out) {
  const Prologue p = read_prologue(prologue);
  const OwnedGathered owned(gathered, p.x.rows, z_width(p), kAny);
  launch(machine, kernels::shrink, p, owned.gathered, read_gemm_input(out, p));
}

}  // namespace

void define_gathered(py::module_& module) { module.def("shrink", shrink, Unlocked()); }

}  // namespace pyfact::bind
