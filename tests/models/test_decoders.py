"""A block with an attention of transformers' kind is one node, or runs that attention itself and says why."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.models.llama import modeling_llama

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from pyfact.models.blocks.attention import masks
from tests import architectures, zoo
from tests.architectures import GROUPED
from tests.models.test_fusion import assert_as_unfused, blocks_of
from tests.oracle import assert_near

TT, LORA = FacTConfig(rank=4), FacTConfig("lora", 3, dropout=0.2)
WINDOW = {"sliding_window": 3}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "llama": {"attention_bias": True},
    "mistral": WINDOW,
    "qwen2": ALTERNATING | {"use_sliding_window": True},
    "qwen3": {"head_dim": 16},
    "gemma": {"head_dim": 16, "num_key_value_heads": 1},
    "gemma2": ALTERNATING | {"head_dim": 16, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma3_text": ALTERNATING | {"head_dim": 16, "query_pre_attn_scalar": 4},
    "phi3": {"partial_rotary_factor": 0.5},
    "smollm3": {"no_rope_layers": [1, 0]},
    "gpt2": {"n_inner": 80},
}
OTHERS = ["distilbert", "whisper"]
IDS = torch.randint(3, 40, (3, 7), generator=torch.Generator().manual_seed(0))
PADDED = torch.tensor([[1] * 7, [1] * 4 + [0] * 3, [1] * 6 + [0]])
ROWS = {
    "causal": {},
    "padded right": {"attention_mask": PADDED},
    "padded left": {"attention_mask": PADDED.flip(1)},
    "with holes": {"attention_mask": PADDED.roll(2, 1)},
    "packed": {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 0, 1]] * 2 + [list(range(7))]), "use_cache": False},
}


def stock(kind, implementation=None, **options):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **GROUPED | DECODERS.get(kind, {}) | options)
    return zoo.redraw(hf.AutoModelForCausalLM.from_config(config, attn_implementation=implementation))


def adapted(kind="llama", config=TT, **options):
    return zoo.randomize(pyfact.apply(stock(kind, **options), config))


def logits(model, **options):
    return model(IDS, **options).logits


def why_outside(model, call=logits):
    """For each block, why it or its attention is not in the node."""
    blocks = zoo.explain(model, call).blocks
    parts = [[part.reason for part in block.parts if part.backend == "torch"] for block in blocks]
    return [block.reason or next(iter(own), None) for block, own in zip(blocks, parts, strict=True)]


def nodes(output):
    found, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [following for following, _ in node.next_functions]
    return sum(node.name() == "_NodeBackward" for node in found)


@pytest.mark.slow_unless(kind=["llama", "gemma2"], implementation=[None])
@pytest.mark.slow_unless(kind=["qwen3", "phi3", "smollm3", "gpt2"], rows=["causal"])
@pytest.mark.parametrize(
    "kind, rows, implementation",
    [
        *((kind, rows, None) for kind in DECODERS for rows in ("causal", "padded left", "packed")),
        *(("llama", rows, None) for rows in ("padded right", "with holes")),
        *((kind, rows, "eager") for kind in ("mistral", "gpt2") for rows in ("padded left", "padded right")),
    ],
)
def test_a_decoder_block_is_one_node(kind, rows, implementation):
    def call(model):
        return logits(model, **ROWS[rows])

    model = adapted(kind, implementation=implementation)
    assert why_outside(model, call) == [None, None]
    assert nodes(model.base_model(IDS, **ROWS[rows])[0]) == 2
    assert_as_unfused(model, call, "cpp", exact=False)


@pytest.mark.parametrize("config", [LORA, UniAdapterConfig(4)], ids=["lora", "uniadapter"])
@pytest.mark.parametrize("name", OTHERS)
def test_so_are_distilberts_and_whispers(name, config):
    def call(model):
        mask = {"attention_mask" if name == "distilbert" else "decoder_attention_mask": PADDED[:, 1:]}
        return model(**architectures.inputs(name) | {"decoder_input_ids": IDS[:, 1:]} | mask).logits

    model = architectures.adapted(name, config).train()
    for block in blocks_of(model) if name == "whisper" else ():
        block.dropout = 0.2
    assert not any(why_outside(model, call))
    assert nodes(call(model)) == len(blocks_of(model))
    assert_as_unfused(model, call, "cpp", exact=False)


def test_a_later_rate_of_an_inline_dropout_counts():
    model = architectures.adapted("whisper", TT).train()
    for name in ("dropout", "activation_dropout"):
        for _ in range(3):
            architectures.run("whisper", model)
        setattr(model.model.decoder.layers[0], name, 0.4)
        assert_as_unfused(model, lambda model: architectures.run("whisper", model), exact=False)


@pytest.mark.parametrize("kind, implementation", [("llama", "sdpa"), ("phi3", "eager"), ("gpt2", "sdpa")])
def test_a_seed_drops_the_same_scores(kind, implementation):
    rates = {"attention_dropout": 0.3, "resid_pdrop": 0.2}
    model = adapted(kind, LORA, implementation=implementation, **rates).train()
    assert why_outside(model) == [None, None]
    assert_as_unfused(model, lambda model: logits(model, attention_mask=PADDED), exact=False)


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["causal", "padded left"])
@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_on_triton(kind, rows):
    if torch.cuda.is_available():
        pytest.skip("the inputs are on the CPU, for the interpreter")
    assert_as_unfused(adapted(kind), lambda model: logits(model, **ROWS[rows]), "triton", exact=False)


@pytest.mark.slow
def test_it_compiles_whole_before_it_has_run():
    graphs = []

    def note(graph, _):
        graphs.append(graph.print_readable(False))
        return graph

    model = adapted("qwen3", num_hidden_layers=1)
    output = torch.compile(model.model, backend=note, fullgraph=True)(IDS, PADDED)
    assert graphs[0].count("pyfact.forward") == 1 and "scaled_dot_product_attention" not in graphs[0]
    with zoo.unfused():
        expected = model.model(IDS, PADDED)
    for ours, theirs in zip((output[0], *cached(output)), (expected[0], *cached(expected)), strict=True):
        assert_near(ours, theirs, 2e-5)


def cached(output):
    cache = output.past_key_values
    parts = [cache.self_attention_cache, cache.cross_attention_cache] if hasattr(cache, "is_updated") else [cache]
    return [tensor for part in parts for layer in part.layers for tensor in (layer.keys, layer.values)]


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "whisper"])
def test_the_cache_has_the_stock_models_contents_and_gradient(kind):
    def call(model):
        output = model(**(architectures.inputs(kind) if kind == "whisper" else {"input_ids": IDS}))
        return torch.cat([tensor.flatten() for tensor in (*cached(output), output.logits)])

    model = architectures.adapted(kind, TT) if kind == "whisper" else adapted(kind)
    for _ in range(3):  # the last repeats a kept run
        assert_as_unfused(model, call, exact=False)


@pytest.mark.parametrize("records", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_decoding_goes_on_from_that_cache(kind, records):
    model = adapted(kind)
    with torch.set_grad_enabled(records):
        cache = model(IDS[:, :4]).past_key_values
        assert why_outside(model, lambda m: m(IDS[:, 4:], past_key_values=hf.DynamicCache())) == [None, None]
        assert_near(model(IDS[:, 4:], past_key_values=cache).logits, logits(model)[:, 4:], 1e-5)


def test_that_cache_can_be_changed_in_place():
    keys, values = cached(adapted()(IDS))[:2]
    before = values.clone()
    assert not keys.zero_().any() and torch.equal(values, before)


def test_under_autocast_the_cache_has_the_stock_models_dtypes():
    model = adapted()
    with torch.autocast("cpu", torch.bfloat16):
        fused = cached(model(IDS))
        with zoo.unfused():
            unfused = cached(model(IDS))
    assert [tensor.dtype for tensor in fused] == [tensor.dtype for tensor in unfused]


def saved_storages(call):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return call(), storages


def test_in_training_the_cache_takes_no_memory_of_its_own():
    model = adapted()
    output, saved = saved_storages(lambda: model(IDS))
    assert {tensor.untyped_storage().data_ptr() for tensor in cached(output)} <= saved.keys()
    assert sum(saved.values()) == sum(saved_storages(lambda: model(IDS, use_cache=False))[1].values())


def test_what_is_saved_is_linear_in_the_length():
    def size(tokens):
        ids, mask = torch.full((1, tokens), 5), (torch.arange(tokens) > 2)[None].long()
        return sum(saved_storages(lambda: model.model(ids, mask))[1].values())

    model = adapted("mistral")
    assert size(192) - size(128) == size(128) - size(64)


def test_a_static_cache_is_the_models_own_business():
    model = adapted()

    def call(model):
        return logits(model, past_key_values=hf.StaticCache(model.config, max_cache_len=9))

    assert why_outside(model, call) == ["the model's own runs, as its cache is no plain DynamicCache"] * 2
    with torch.no_grad():
        assert_near(call(model), logits(model), 1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_foreign_checkpoint_meets_the_cache_that_it_filled(reentrant):
    model = adapted().train()
    expected = zoo.gradients(model, logits(model))
    for block in blocks_of(model):
        block.forward = lambda x, own=block.forward, **kw: checkpoint(
            lambda x: own(x, **kw), x, use_reentrant=reentrant
        )
    output = model(IDS)
    zoo.assert_same_gradients(zoo.gradients(model, output.logits), expected)
    assert output.past_key_values.get_seq_length() == 7


def test_a_masks_ranges_are_found_once_in_each_pass(monkeypatch):
    seen, ranges_of = [], masks.ranges_of
    monkeypatch.setattr(masks, "ranges_of", lambda *args: (seen.append(1), ranges_of(*args))[1])
    model, mask = adapted(), torch.ones(3, 1, 7, 7, dtype=torch.bool).tril()
    logits(model, attention_mask=mask)
    assert len(seen) == 1
    mask.numpy()[:, :, 3:, :2] = False  # which its version does not show
    assert_as_unfused(model, lambda model: logits(model, attention_mask=mask), exact=False)
    assert len(seen) == 2


def first_attention(model):
    return model.model.layers[0].self_attn


def patch_forward(attention):
    attention.forward = lambda **kwargs: (type(attention).forward(attention, **kwargs)[0] / 2, None)


CHANGES = {
    "self_attn has a hook": lambda a: a.register_forward_hook(lambda _, args, output: (output[0] / 2, None)),
    "self_attn.k_proj has a hook": lambda a: a.k_proj.register_forward_hook(lambda _, args, output: output.tanh()),
    "self_attn has a forward of its own": patch_forward,
    "the norms of its heads train": lambda a: a.q_norm.requires_grad_(True),
    "it holds a LayerNorm (k_norm)": lambda a: setattr(a, "k_norm", nn.LayerNorm(16).requires_grad_(False)),
    None: lambda a: vars(a).update(scaling=2.0),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_later_change_to_the_attention_counts(reason):
    model = adapted("qwen3")
    for _ in range(3):
        logits(model)
    CHANGES[reason](first_attention(model))
    assert why_outside(model) == [reason and f"the model's own runs, as {reason}", None]
    output = logits(model)
    grads = zoo.gradients(model, output)
    with zoo.unfused():
        expected = logits(model)
    assert_near(output, expected, 2e-5)
    zoo.assert_same_gradients(grads, zoo.gradients(model, expected))


def test_so_does_a_setting_that_only_a_trial_can_read():
    model = adapted("smollm3")
    before = logits(model)
    first_attention(model).use_rope = False
    assert why_outside(model) == [None, None] and not torch.allclose(logits(model), before, atol=1e-2)
    assert_as_unfused(model, logits, exact=False)


def test_so_does_a_patched_function_until_it_is_restored(monkeypatch):
    model = adapted()
    logits(model)
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    assert why_outside(model) == ["the model's own runs, as rotate_half has been patched"] * 2
    monkeypatch.undo()
    assert why_outside(model) == [None, None]
    monkeypatch.setitem(hf.AttentionInterface._global_mapping, "sdpa", modeling_llama.eager_attention_forward)
    assert_as_unfused(model, logits, exact=False)


def test_the_attention_maps_are_returned():
    model = adapted(implementation="eager")
    assert [maps.shape for maps in model(IDS, output_attentions=True).attentions] == [(3, 4, 7, 7)] * 2
    assert why_outside(model) == [None, None]


class Renamed(modeling_llama.LlamaAttention):
    """Llama's arithmetic in other words, and then whatever `twist` adds."""

    def twist(self, q, position_ids):
        return q

    def forward(self, hidden_states, position_embeddings, attention_mask, position_ids, **kwargs):
        cos, sin = (table[:, None] for table in position_embeddings)
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (layer(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for layer in projections)
        q, k = (x * cos + modeling_llama.rotate_half(x) * sin for x in (self.twist(q, position_ids), k))
        mixed = nn.functional.scaled_dot_product_attention(
            q, k, v, attention_mask, is_causal=attention_mask is None, scale=self.scaling, enable_gqa=True,
            dropout_p=self.attention_dropout * self.training,
        )  # fmt: skip
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), None


class Doubling(Renamed):
    def twist(self, q, position_ids):
        return 2 * q


class Clamping(Renamed):
    def twist(self, q, position_ids):
        return q.clamp(-100, 100)


class DoublingLongRows(Renamed):
    def twist(self, q, position_ids):
        return 2 * q if q.shape[2] > 6 else q


class ReadingPositions(Renamed):
    def twist(self, q, position_ids):
        return q * (1 + position_ids[:, None, :, None] / 1e6)


@pytest.mark.parametrize(
    "kind, reason",
    [
        (Renamed, None),
        (Doubling, "it computes something that the kernels do not"),
        (Clamping, "it computes with clamp"),
        (DoublingLongRows, "its code compares sizes"),
        (ReadingPositions, "it could not be checked"),
    ],
)
def test_an_attention_is_known_by_what_it_computes(kind, reason):
    def call(model):
        return logits(model, use_cache=False)

    model = stock("llama")
    first_attention(model).__class__ = kind
    found = why_outside(zoo.randomize(pyfact.apply(model, TT)), call)[0]
    assert found is None if reason is None else reason in found
    assert_as_unfused(model, call, exact=False)


def test_a_copy_of_the_model_is_fused_too():
    model = adapted("qwen3")
    twin = copy.deepcopy(model)
    assert why_outside(twin) == [None, None] and torch.equal(logits(twin), logits(model))
