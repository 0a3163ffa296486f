"""What holds for every op: checks, the choice of back end, registration, second derivatives."""

import subprocess
import sys
import threading

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import pyfact
from pyfact import backends, ops, processor
from tests import oracle
from tests.oracle import BACKENDS, ROOT, compare, device_for, with_named_ups


def example(op):
    """(the op, its oracle, inputs)"""
    if op == "uniadapter":
        return with_named_ups(ops.uniadapter), oracle.adapter, oracle.adapter_inputs((5,), 8, 3)
    if op == "pfa":
        return ops.pfa, lambda **given: oracle.pfa(**given)[0], oracle.pfa_inputs(2, 3, 4, 8)
    kind, _, form = op.rpartition("_")
    inputs = oracle.fact_inputs(kind, (5,), 16, 8, 8, 3)
    if form == "weight":
        del inputs["x"], inputs["bias"]
    return getattr(ops, op), oracle.fact_linear if form == "linear" else oracle.dense_weight, inputs


def leaves(inputs, device="cpu"):
    return {name: t if t is None else t.to(device).requires_grad_() for name, t in inputs.items()}


@pytest.mark.parametrize(
    "op, change, message",
    [
        ("tt_linear", {"x": torch.zeros(5, 9)}, r"x must have shape \[..., 8\]"),
        ("tt_linear", {"x": torch.zeros(5, 8).long()}, "floating-point"),
        ("tt_linear", {"x": [1.0]}, "x must be a tensor"),
        ("tt_linear", {"x": torch.zeros(5, 8).to_sparse()}, "dense"),
        ("tt_linear", {"weight": torch.zeros(16, 8).half()}, "weight has dtype torch.float16, but x has"),
        ("tt_linear", {"u": torch.zeros(8, 3).double()}, "u has dtype"),
        ("tt_linear", {"u": torch.zeros(8, 3, device="meta")}, "u is on device meta"),
        ("tt_linear", {"bias": torch.zeros(15)}, r"bias must have shape \[16\]"),
        ("tt_linear", {"core": torch.zeros(1, 2, 3, 3)}, r"core must have shape \[2, 1, 3, 3\]"),
        ("tt_linear", {"v": torch.zeros(9, 3)}, "v must have shape"),
        ("tt_linear", {"u": torch.zeros(8, 0)}, r"u must have shape \[d, rank\]"),
        ("tt_linear", {"u": torch.zeros(8, 129), "core": torch.zeros(2, 1, 129, 3)}, "rank must be from 1 to 128"),
        ("tt_linear", {"dropout": 1.0}, "dropout must be"),
        ("tt_linear", {"scale": float("inf")}, "scale must be finite"),
        ("tt_linear", {"backend": "cuda"}, "backend must be one of auto"),
        ("tucker_linear", {"p": torch.zeros(2, 1, 4)}, r"p must have shape \[2, 1, 3\]"),
        ("matrix_batch_linear", {"u": torch.zeros(1, 1, 8, 3)}, "the weight's blocks"),
        ("matrix_batch_linear", {"v": torch.zeros(2, 1, 8, 4)}, "v must have shape"),
        ("tucker_weight", {"core": torch.zeros(3, 3, 4)}, "core must have shape"),
        ("uniadapter", {"up1": torch.zeros(3, 8)}, r"ups\[1\] must have shape \[8, 3\]"),
        ("uniadapter", {"down": torch.zeros(1025, 8)}, "from 1 to 1,024"),
        ("uniadapter", {"activation": "tanh"}, "activation must be one of"),
        ("uniadapter", {"residual": torch.zeros(8)}, "residual must have shape"),
        ("uniadapter", {"residual": 1}, "residual must be True, False or a tensor"),
        ("pfa", {"frames": torch.zeros(2, 4, 8)}, "frames must have shape"),
        ("pfa", {"frames": torch.zeros(2, 1025, 1, 8)}, "from 1 to 1,024"),
        ("pfa", {"text_cls": torch.zeros(2, 7)}, r"text_cls must have shape \[2, 8\]"),
        ("pfa", {"mask": torch.ones(2, 3)}, "mask must be a bool tensor"),
        ("pfa", {"mask": torch.ones(3, 2).bool()}, r"mask must have shape \[2, 3\]"),
        ("pfa", {"temperature": 0}, "above 0"),
        ("pfa", {"normalize": "max"}, "normalize must be one of"),
    ],
)
def test_bad_arguments_raise_before_any_kernel(op, change, message, launches):
    function, _, inputs = example(op)
    with pytest.raises((ValueError, TypeError), match=message):
        function(**inputs | change)
    assert not launches


@pytest.mark.parametrize("op", ops.__all__)
def test_a_named_back_end_never_falls_back(op, launches):
    function, _, inputs = example(op)
    doubles = tree_map_only(torch.Tensor, torch.Tensor.double, inputs)
    for backend in ("cpp", "triton"):
        with pytest.raises(pyfact.BackendUnavailable, match=f"the {backend} back end cannot run {op}.*float64"):
            function(**doubles, backend=backend)
    function(**doubles)
    function(**inputs)
    assert launches == ["reference", "cpp"]


@pytest.mark.parametrize("op", ["tt_linear", "uniadapter", "pfa"])
def test_the_order_of_precedence_and_the_backward_pass(op, launches, monkeypatch):
    function, _, inputs = example(op)
    monkeypatch.setenv("PYFACT_BACKEND", "reference")
    with pyfact.use_backend("cpp:portable"):
        outputs = [function(**leaves(inputs)), function(**inputs, backend="cpp")]
        other = threading.Thread(target=function, kwargs=inputs)
        other.start()
        other.join()
    outputs[0].sum().backward()
    assert launches == ["cpp:portable", "cpp", "reference", "cpp:portable"]
    monkeypatch.setenv("PYFACT_BACKEND", "fast")
    with pytest.raises(ValueError, match="PYFACT_BACKEND must be one of"):
        function(**inputs)


@pytest.mark.parametrize("backend", ["reference", "cpp"])
@pytest.mark.parametrize("op", ["tt_linear", "uniadapter"])
def test_torch_is_given_no_product_in_a_dtype_that_the_cpu_emulates(op, backend, monkeypatch):
    monkeypatch.setattr(processor, "is_native", lambda dtype: dtype != torch.bfloat16)
    monkeypatch.setattr(backends, "load", backends.load.__wrapped__)
    with torch.profiler.profile(record_shapes=True) as profile:
        compare(*example(op), backend, torch.bfloat16)
    products = [e.dtypes()[0] for e in profile.profiler.kineto_results.events() if e.name().endswith(("mm", "mm_"))]
    assert "double" in products and not any("BFloat16" in dtype for dtype in products)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "pyfact":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("op", ["tt_linear", "matrix_batch_linear", "tt_weight", "uniadapter", "pfa"])
@pytest.mark.slow_unless(backend=["cpp"], op=["tt_linear", "uniadapter", "pfa"])
def test_opcheck(op, backend):
    function, _, inputs = example(op)
    with Recorder() as recorder:
        function(**leaves(inputs, device_for(backend)), backend=backend).sum().backward()
    assert len(recorder.calls) == 2
    for registered, args in recorder.calls:
        torch.library.opcheck(registered, tree_map_only(torch.Tensor, torch.Tensor.detach, args))


@pytest.mark.parametrize("backend", ["cpp", "triton"])
@pytest.mark.parametrize("op", ops.__all__)
@pytest.mark.slow_unless(backend=["cpp"], op=["tt_linear", "matrix_batch_linear"])
def test_fullgraph(op, backend):
    torch.compiler.reset()
    function, expected, inputs = example(op)
    compare(torch.compile(function, fullgraph=True, backend="aot_eager"), expected, inputs, backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("op", ops.__all__)
@pytest.mark.slow_if(backend=["triton"])
def test_second_derivatives(op, backend):
    function, expected, inputs = example(op)

    def penalty(function):
        def call(**given):
            tensors = [t for t in given.values() if torch.is_tensor(t)]
            first = torch.autograd.grad(function(**given).sin().sum(), tensors, create_graph=True)
            return torch.cat([grad.flatten() for grad in first])

        return call

    compare(penalty(function), penalty(expected), inputs, backend)


@pytest.mark.parametrize("op", ops.__all__)
def test_an_output_may_be_changed_in_place(op):
    function, expected, inputs = example(op)
    compare(lambda **given: function(**given).mul_(2), lambda **given: 2 * expected(**given), inputs, "cpp")


ARRANGEMENTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "every other": lambda t: torch.stack([t, t + 1], -1)[..., 0],
    "offset rows": lambda t: torch.nn.functional.pad(t, (1, 2))[..., 1:-2],
}


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("backend", ["reference", "cpp", "cpp:portable", "triton:fused", "triton:cublas"])
@pytest.mark.parametrize("op", ops.__all__)
@pytest.mark.slow_unless(backend=["cpp"])
def test_drawn_shapes_strides_dtypes_and_gradients(op, backend):
    on_triton = backend.startswith("triton")

    @settings(
        max_examples=5 if on_triton else 25,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def check(data):
        def size(low, high):
            return data.draw(st.integers(low, high))

        torch.manual_seed(size(0, 1000))
        lead = data.draw(st.lists(st.integers(2, 6), min_size=1, max_size=2))
        function, expected, _ = example(op)
        if op == "uniadapter":
            inputs = oracle.adapter_inputs(lead, size(4, 70), size(2, 80), size(1, 3), data.draw(st.booleans()))
            options = {"activation": "gelu", "residual": data.draw(st.booleans())}
        elif op == "pfa":
            inputs = oracle.pfa_inputs(2, size(3, 20), size(2, 5), size(4, 40), data.draw(st.sampled_from([None, 7])))
            options = {"normalize": data.draw(st.sampled_from(["sum", "mean"]))}
        else:
            kind, _, form = op.rpartition("_")
            inputs = oracle.fact_inputs(
                kind, lead, size(4, 70), size(4, 70), size(20, 40), (size(3, 9), size(2, 40), size(2, 40))
            )
            options = {"dropout": data.draw(st.sampled_from([0, 0.2])), "training": True} if form == "linear" else {}
            inputs = {name: t for name, t in inputs.items() if form == "linear" or name not in ("x", "bias")}
        dtypes = [torch.float32] + ([torch.float64] if backend == "reference" else [torch.float16, torch.bfloat16])
        frozen = data.draw(st.sets(st.sampled_from(sorted(inputs))))
        arrange = ARRANGEMENTS[data.draw(st.sampled_from(sorted(ARRANGEMENTS)))]
        compare(
            function,
            expected,
            inputs,
            backend,
            data.draw(st.sampled_from(dtypes)),
            frozen=frozen,
            arrange=arrange,
            **options,
        )

    check()


@pytest.mark.slow
def test_import_needs_no_triton_no_extension_and_no_extras():
    script = """
import sys
sys.modules.update(dict.fromkeys(["triton", "pyfact._C", "transformers", "typer"]))
import torch, pyfact
assert not torch.cuda.is_initialized()
pyfact.nn.FacTLinear(4, 4)(torch.ones(2, 4)).sum().backward()
sys.argv = ["pyfact", "info"]
import pyfact.__main__
pyfact.__main__.main()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert "cpp is not available: the extension is not built" in done.stdout, done.stderr
    assert "Triton cannot be imported" in done.stdout
