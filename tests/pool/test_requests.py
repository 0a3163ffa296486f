"""The pool's interface, and that requests stay apart."""

import copy
import gc
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pyfact
from tests import architectures, oracle, zoo
from tests.pool.mixes import KINDS, TOLERANCE, assert_rows, expected_rows, pool_of, save, save_kinds

NAMES = ["tt", None, "uniadapter", "lora", "matrix_batch", "tucker"]
PIXELS = zoo.inputs(len(NAMES))[0]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return save_kinds(zoo.build("vit"), tmp_path_factory.mktemp("adapters"))


@pytest.fixture
def plain():
    return zoo.build("vit")


@pytest.fixture
def pool(plain, folders):
    return pool_of(plain, folders)


def logits(pool, names=NAMES, pixels=PIXELS):
    return pool(pixel_values=pixels, adapter_names=names).logits


@pytest.mark.slow_if(backend=["triton"])
@pytest.mark.parametrize(
    "backend, precision",
    [("reference", "float64"), ("triton", "float32"), ("cpp", "bfloat16"), ("cpp", "autocast"), ("triton", "autocast")],
)
def test_back_ends_and_precisions(plain, folders, backend, precision):
    device, dtype = oracle.device_for(backend), torch.float32 if precision == "autocast" else getattr(torch, precision)
    expected = expected_rows(copy.deepcopy(plain).double(), folders, NAMES, lambda model: model(PIXELS.double()).logits)
    pool, pixels = pool_of(plain.to(device, dtype), folders), PIXELS.to(device, dtype)
    with pyfact.use_backend(backend), torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
        mixed = logits(pool, pixels=pixels)
    assert mixed.dtype == (torch.bfloat16 if precision == "autocast" else dtype) and not mixed.requires_grad
    oracle.assert_near(mixed.cpu(), torch.stack(expected), 4 * oracle.TOLERANCE[mixed.dtype])


def test_blocks_that_must_run_module_by_module(pool):
    fused = logits(pool)
    assert pool.why_unfused(PIXELS, adapter_names=NAMES) == {}
    with zoo.unfused():
        assert len(pool.why_unfused(PIXELS, adapter_names=NAMES)) == 2
        oracle.assert_near(logits(pool), fused, TOLERANCE)


MIXES = [NAMES, [None] * 6, ["tt"] * 6, ["uniadapter", "lora"] * 3]


def test_triton_launches_do_not_depend_on_the_mix(plain, folders, monkeypatch):
    from pyfact.kernels.gathered import shrink_kernel

    pool, seen = pool_of(plain.to(oracle.GPU), folders), []
    monkeypatch.setattr(type(shrink_kernel), "run", lambda kernel, *_, **__: seen[-1].append(kernel.fn.__name__))
    for names in MIXES:
        seen.append([])
        with pyfact.use_backend("triton"):
            logits(pool, names, PIXELS.to(oracle.GPU))
    assert all(launches == seen[0] for launches in seen) and seen[0].count("shrink_kernel") == 2 * 5 + 1


class _Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **kwargs or {})


def test_torch_ops_do_not_grow_with_the_adapters_in_a_batch(plain, folders):
    pool, counts = pool_of(plain, {str(row): folders["tt"] for row in range(12)}), []
    for different in (2, 12):
        with _Counting() as counting:
            logits(pool, [str(row % different) for row in range(12)], PIXELS.repeat(2, 1, 1, 1))
        counts.append(counting.count)
    assert counts[0] == counts[1]


def test_names_replacing_and_unloading(pool, folders):
    before = logits(pool)
    pool.load("tt", folders["lora"])
    assert torch.equal(logits(pool, "tt")[3], before[3]) and pool.names == list(KINDS)
    pool.unload("tt")
    assert "tt" not in pool and "lora" in pool
    for refused in (pool.unload, pool.labels, lambda name: logits(pool, [name] * 6)):
        with pytest.raises(KeyError, match="'tt'"):
            refused("tt")


def test_bad_arguments(pool, plain, folders):
    with pytest.raises(ValueError, match="2 entries, for a batch of 6"):
        logits(pool, ["tt", None])
    with pytest.raises(TypeError, match="must be a list"):
        logits(pool, {"tt"})
    with pytest.raises(TypeError, match="must be a string"):
        pool.load(None, folders["tt"])
    with pytest.raises(KeyError, match="plain model"):
        pool.unload(None)
    with pytest.raises(ValueError, match="one device"):
        pyfact.AdapterPool(copy.deepcopy(plain).to("meta"))
    with pytest.raises(ValueError, match="remove_adapter"):
        pyfact.AdapterPool(pyfact.load_adapter(copy.deepcopy(plain), folders["tt"]))
    plain.vit.forward = lambda *args, **kwargs: type(plain.vit).forward(plain.vit, *args, **kwargs)
    with pytest.raises(ValueError, match="vit has been given a function"):
        pyfact.AdapterPool(plain)


def test_a_load_that_fails_changes_nothing(pool, folders, tmp_path):
    before, damaged = logits(pool), shutil.copytree(folders["lora"], tmp_path / "damaged")
    file = next(damaged.glob("*.safetensors"))
    file.write_bytes(file.read_bytes()[:-4] + b"\0\0\0\1")
    for folder in (damaged, save(zoo.build("bert"), KINDS["tt"], tmp_path / "bert")):
        for name in ("tt", "new"):
            with pytest.raises(pyfact.AdapterError):
                pool.load(name, folder)
    assert pool.names == list(KINDS) and torch.equal(logits(pool), before)


def test_the_model_and_the_pool_leave_each_other_alone(plain, folders):
    own = plain.train()(PIXELS).logits
    pool = pool_of(plain, folders)
    before = logits(pool)
    assert plain.training and torch.equal(plain(PIXELS).logits, own)
    assert pool._model.vit.embeddings.cls_token.data_ptr() == plain.vit.embeddings.cls_token.data_ptr()
    pyfact.load_adapter(plain, folders["lora"])
    assert torch.equal(logits(pool), before)


@pytest.mark.parametrize("spoilt", ["row", "adapter"])
def test_a_nan_reaches_no_other_row(pool, plain, spoilt, tmp_path):
    before, pixels = logits(pool), PIXELS.clone()
    if spoilt == "row":
        pixels[3, 0, 0, 0] = torch.nan
    else:
        pool.load("lora", save(plain, pyfact.FacTConfig("lora", 17, scale=1e38), tmp_path))
    after, others = logits(pool, pixels=pixels), [0, 1, 2, 4, 5]
    assert after[3].isnan().all() and torch.equal(after[others], before[others])


def test_a_call_finishes_with_the_adapters_that_it_began_with(plain, folders):
    began, resume = threading.Event(), threading.Event()

    def pause(*_):
        if threading.current_thread() is not threading.main_thread():
            began.set()
            assert resume.wait(60)

    plain.vit.layers[0].register_forward_hook(pause)
    pool, names = pool_of(plain, {name: folders[name] for name in ("tt", "lora")}), ["tt", "lora", None] * 2
    before, unloaded = logits(pool, names), weakref.ref(pool._entries["lora"].bank.values)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(logits, pool, names)
        assert began.wait(60)
        pool.load("tt", folders["uniadapter"])
        pool.unload("lora")
        meanwhile, is_held = logits(pool, "tt"), unloaded() is not None
        resume.set()
        assert is_held and torch.equal(running.result(), before)
    assert_rows(meanwhile, expected_rows(plain, folders, ["uniadapter"] * 6, lambda model: model(PIXELS).logits))
    assert unloaded() is None


def test_memory_is_freed_without_the_garbage_collector(pool):
    banks = [weakref.ref(entry.bank.values) for entry in pool._entries.values()]
    gc.disable()
    try:
        logits(pool)
        for name in pool.names:
            pool.unload(name)
        assert all(bank() is None for bank in banks)
    finally:
        gc.enable()


def test_threads_call_while_others_load(plain, folders):
    expected, pool = logits(pool_of(plain, folders), "tt"), pool_of(plain, {"tt": folders["tt"]})
    own = plain(PIXELS).logits.detach()

    def call(row):
        names = ["tt" if index == row else None for index in range(6)]
        for _ in range(15):
            assert_rows(logits(pool, names), [(expected if name else own)[i] for i, name in enumerate(names)])

    def churn():
        for name, folder in [*folders.items()] * 2:
            pool.load("other", folder)
            pool.load("tt", folders["tt"])
            assert pool.labels("other"), name
            pool.unload("other")

    with ThreadPoolExecutor(4) as threads:
        for job in [threads.submit(churn), *(threads.submit(call, row) for row in range(3))]:
            job.result()


def test_rebinding_the_models_tensors_and_training_its_statistics_leave_the_pool_alone():
    plain, inputs = architectures.build("segformer"), architectures.inputs("segformer")
    pool = pyfact.AdapterPool(plain)
    before = pool(**inputs, adapter_names=None).logits
    plain.train()(**inputs)
    for parameter in plain.parameters():
        parameter.data = parameter.data + 1
    assert torch.equal(pool(**inputs, adapter_names=None).logits, before)


def test_the_pool_keeps_ties_and_takes_no_memory_for_the_backbone():
    plain = architectures.build("qwen3")
    twin = pyfact.AdapterPool(plain)._model
    assert twin.lm_head.weight is twin.model.embed_tokens.weight
    assert [own.data_ptr() for own in twin.parameters()] == [given.data_ptr() for given in plain.parameters()]


@pytest.mark.parametrize("head", [None, ["classifier", "vit.layernorm"]])
def test_loading_and_merging_into_the_model_leave_its_pool_alone(plain, pool, head, tmp_path):
    before = logits(pool)
    pyfact.load_adapter(plain, save(plain, pyfact.FacTConfig(head=head), tmp_path))
    assert torch.equal(logits(pool), before)
    pyfact.merge(plain)
    assert torch.equal(logits(pool), before)
