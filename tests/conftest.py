import gc
import os

# Tests run more threads than there are cores, and a thread that spins keeps the others waiting.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

# Triton reads this when a kernel is defined, so it is set before any test imports one.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
os.environ.pop("PYFACT_BACKEND", None)
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_configure(config):
    config.addinivalue_line("markers", "slow_if(**values): a case is slow if each named parameter is in its list")
    config.addinivalue_line("markers", "slow_unless(**values): only the cases that one such mark describes are quick")


def pytest_itemcollected(item):
    """Splits a grid of cases between the two tiers."""

    def describes(mark):
        return all(item.callspec.params[name] in values for name, values in mark.kwargs.items())

    quick = [describes(mark) for mark in item.iter_markers("slow_unless")]
    if any(map(describes, item.iter_markers("slow_if"))) or (quick and not any(quick)):
        item.add_marker(pytest.mark.slow)
    # A block of ViT-B's width takes seconds in the interpreter, so the default strategy stands for the others.
    if item.path.name == "test_production.py" and "triton:" in item.name:
        item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="module")
def _imports_out_of_the_collectors_sight():
    """Else each full collection walks all of torch and transformers for a second, and every `Trainer` asks for one."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("PYFACT_TUNED", str(tmp_path_factory.getbasetemp() / "no-tables"))
    torch.manual_seed(0)


@pytest.fixture
def own_families():
    """What a test registers is gone after it."""
    from pyfact.models.discovery.family import USER_FAMILIES

    yield
    USER_FAMILIES.clear()


@pytest.fixture
def launches(monkeypatch):
    """The back end of each node, forward or backward, in order."""
    from pyfact import backends  # only after the environment above is set

    seen, load = [], backends.load
    monkeypatch.setattr(backends, "load", lambda name: (seen.append(name), load(name))[1])
    return seen


@pytest.fixture
def kernels_launched(monkeypatch):
    """The name and the constants of each Triton launch, in order."""
    from pyfact.kernels.linear.project import project_kernel

    seen, run = [], type(project_kernel).run

    def noting(kernel, *args, **constants):
        seen.append((kernel.fn.__name__.removesuffix("_kernel"), constants))
        return run(kernel, *args, **constants)

    monkeypatch.setattr(type(project_kernel), "run", noting)
    return seen


@pytest.fixture(params=[1, 3], ids=["1 thread", "3 threads"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(before)


@pytest.fixture
def poisoned():
    """Fills every fresh buffer with NaN, so that an unwritten tail shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
