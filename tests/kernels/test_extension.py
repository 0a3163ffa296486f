import pytest
import torch

from pyfact import ops
from tests.oracle import fact_inputs

# `make gpu` runs without it. Elsewhere a missing extension fails the ops' own tests.
cpp = pytest.importorskip("pyfact.backends.cpp", exc_type=ImportError)


def test_an_unproven_level_is_never_chosen_unasked():
    assert ("avx2" if "avx2" in cpp.LEVELS else "portable") == cpp.DEFAULT_LEVEL


def test_a_level_that_the_cpu_lacks_is_refused():
    missing = [level for level in ("avx2", "avx512") if level not in cpp.LEVELS]
    if not missing:
        pytest.skip("this CPU has every level")
    with pytest.raises(RuntimeError, match=f"this CPU has no {missing[0]}"):
        ops.tt_linear(**fact_inputs("tt", (2,), 4, 4, 4, 2), backend=f"cpp:{missing[0]}")


def test_the_extension_checks_sizes_itself():
    """The registered ops can be called without the checks of `pyfact.ops`."""
    x, u, core = torch.zeros(5, 8), torch.zeros(8, 3), torch.zeros(1, 1, 3, 3)

    def call(core=core, bias=x[0]):
        torch.ops.pyfact.fact_forward(
            x, [torch.zeros(8, 8)], u, core, u, *[None] * 3, 1.0, "none", 0.0, [bias], None, "cpp"
        )

    with pytest.raises(ValueError, match="bad core"):
        call(core=core[..., :2])
    with pytest.raises(ValueError, match="bad bias"):
        call(bias=x[0, :7])
