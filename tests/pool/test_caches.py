"""A cache serves only the adapters that filled it, row by row."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers as hf

import pyfact
from tests import architectures
from tests.pool.mixes import assert_rows, expected_rows, pool_of, save_kinds

NAMES = ["tt", None, "lora"]
IDS = architectures.text(3)["input_ids"]


@pytest.fixture(scope="module")
def plain():
    return architectures.build("llama")


@pytest.fixture(scope="module")
def folders(plain, tmp_path_factory):
    return save_kinds(plain, tmp_path_factory.mktemp("adapters"), ("tt", "lora"))


@pytest.fixture
def pool(plain, folders):
    return pool_of(plain, folders)


def filled(pool, names=NAMES):
    """With as many tokens as samples, so that the first call also runs its experiment."""
    cache = hf.DynamicCache()
    pool(IDS[:, :3], past_key_values=cache, adapter_names=names)
    return cache


MOVES = {
    "as it is": (lambda cache: None, [0, 1, 2]),
    "reordered": (lambda cache: cache.reorder_cache(torch.tensor([2, 0, 1])), [2, 0, 1]),
    "selected": (lambda cache: cache.batch_select_indices(torch.tensor([True, False, True])), [0, 2]),
    "repeated": (lambda cache: cache.batch_repeat_interleave(2), [0, 0, 1, 1, 2, 2]),
}


@pytest.mark.parametrize("how", MOVES)
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_rows_keep_their_adapters(pool, plain, folders, how, duplicate):
    cache, (move, rows) = duplicate(filled(pool)), MOVES[how]
    move(cache)
    names = [NAMES[row] for row in rows]
    for wrong in (names[::-1], "tt"):
        with pytest.raises(pyfact.MixError, match="of the cache was not filled by"):
            pool(IDS[rows, 3:], past_key_values=cache, adapter_names=wrong)
    expected = expected_rows(plain, folders, names, lambda model: model(IDS[rows]).logits[:, 3:])
    assert_rows(pool(IDS[rows, 3:], past_key_values=cache, adapter_names=names).logits, expected)


def test_a_replaced_adapter_is_another(pool, folders):
    cache = pool(IDS[:, :3], use_cache=True, adapter_names="tt").past_key_values
    pool.load("tt", folders["lora"])
    with pytest.raises(pyfact.MixError, match="row 0 .* now 'tt'"):
        pool.generate(IDS, past_key_values=cache, max_new_tokens=1, adapter_names="tt")
    cache.reset()
    pool(IDS, past_key_values=cache, adapter_names=NAMES)
    assert cache.get_seq_length() == IDS.shape[1]


def test_generate_goes_on_from_its_own_cache(pool):
    options = {"min_new_tokens": 2, "max_new_tokens": 2, "adapter_names": NAMES}
    first = pool.generate(IDS, return_dict_in_generate=True, **options)
    with pytest.raises(pyfact.MixError, match="row 1"):
        pool.generate(first.sequences, past_key_values=first.past_key_values, max_new_tokens=1, adapter_names="tt")
    continued = pool.generate(first.sequences, past_key_values=first.past_key_values, **options)
    assert torch.equal(continued, pool.generate(first.sequences, **options))


def test_a_cache_is_freed_without_the_garbage_collector(pool):
    gc.disable()
    try:
        cache = weakref.ref(filled(pool))
        assert cache() is None
    finally:
        gc.enable()
