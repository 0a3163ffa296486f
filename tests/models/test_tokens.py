"""`tokens=` trains some rows of the embedding and of the LM head, and no others."""

import copy
import pickle

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from tests import architectures, zoo
from tests.architectures import build
from tests.oracle import TOLERANCE, assert_near

TOKENS = [0, 7, 41, 49]  # the first is the padding
TT = FacTConfig(rank=4, tokens=TOKENS)
IDS = torch.tensor([[3, 7, 41, 7, 9, 49], [0, 0, 5, 41, 8, 7]])
NEW = torch.tensor([[3, 50, 51, 7, 50, 9]])


def run(model, ids=IDS, **options):
    is_seq2seq = getattr(model, "_orig_mod", model).config.is_encoder_decoder
    return model(input_ids=ids, **{"decoder_input_ids": ids} if is_seq2seq else {}, **options).logits


def adapted(name, config=TT):
    return architectures.adapted(name, config)


def with_dense_tables(name, model):
    """In float64, without `tokens`, and with whole tables that train."""
    config = copy.copy(model.pyfact.config)
    object.__setattr__(config, "tokens", None)
    dense = pyfact.apply(build(name).double(), config)
    dense.pyfact.load_state_dict(model.pyfact.state_dict(), strict=False)
    tables = {"embedding": dense.get_input_embeddings().weight, "head": dense.get_output_embeddings().weight}
    if tables["head"] is tables["embedding"]:
        del tables["head"]
    for key, table in tables.items():
        table.data[TOKENS] = model.pyfact.get_parameter(f"tokens.{key}.rows").double()
        table.requires_grad_(True)
    return dense, tables


def assert_same_gradients(model, output, dense, tables, expected, tolerance=1e-4):
    wanted = {key: grad for key, grad in zoo.gradients(dense, expected).items() if key.startswith("pyfact.")}
    wanted |= {f"pyfact.tokens.{key}.rows": table.grad[TOKENS] for key, table in tables.items()}
    zoo.assert_same_gradients(zoo.gradients(model, output), wanted, tolerance)


@pytest.mark.parametrize("config", [TT, UniAdapterConfig(4, tokens=TOKENS)], ids=["tt", "uniadapter"])
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "t5"])
def test_outputs_and_gradients(name, config, monkeypatch):
    monkeypatch.delattr("pyfact.nn.overlaid.WithRows.dense")
    model = pyfact.apply(build(name), config)
    assert_near(run(model), run(build(name)), TOLERANCE[torch.float32])
    dense, tables = with_dense_tables(name, zoo.randomize(model))
    assert len(tables) == (2 if name == "llama" else 1)
    assert_near(run(model), run(dense), 2e-5)
    assert_same_gradients(model, run(model), dense, tables, run(dense))


def test_a_classifier_has_only_an_embedding():
    model = adapted("distilbert")
    assert [table.path for table in model.pyfact.token_tables] == ["distilbert.embeddings.word_embeddings"]
    assert zoo.gradients(model, run(model))["pyfact.tokens.embedding.rows"].any(1).tolist() == [False, True, True, True]


def test_a_parent_that_reads_the_table_gets_the_rows():
    class Reading(hf.LlamaForCausalLM):
        def forward(self, input_ids):
            hidden = self.model(input_ids).last_hidden_state
            return hf.modeling_outputs.CausalLMOutput(logits=hidden @ self.lm_head.weight.T)

    model = build("llama")
    model.__class__ = Reading
    dense, tables = with_dense_tables("llama", zoo.randomize(pyfact.apply(model, TT)))
    assert_near(run(model), run(dense), 2e-5)
    assert_same_gradients(model, run(model), dense, tables, run(dense))
    assert type(model.lm_head.weight) is torch.nn.Parameter


@pytest.mark.parametrize("name", ["llama", "qwen3", "t5"])
@torch.no_grad()
def test_disable_save_load_merge_and_remove(name, tmp_path):
    model = adapted(name)
    expected = run(model)
    zoo.assert_disables_and_reloads(model, build(name), run, tmp_path)
    pyfact.merge(model)
    assert_near(run(model), expected, 2e-5)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (name != "llama")
    assert (model.lm_head.weight != build(name).lm_head.weight).any(1).nonzero().flatten().tolist() == TOKENS


@pytest.fixture(params=["llama", "qwen3"])
def opened(request, tmp_path):
    build(request.param).save_pretrained(tmp_path / "base")
    return lambda: hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")


def grown(model, seed=0, size=52):
    torch.manual_seed(seed)
    model.resize_token_embeddings(size, mean_resizing=False)
    return model


def test_added_tokens_load_into_the_published_backbone(opened, tmp_path):
    model = zoo.randomize(pyfact.apply(grown(opened()), FacTConfig(rank=4, tokens=[50])))
    pyfact.save_adapter(model, tmp_path / "ours")
    (file,) = (tmp_path / "ours").glob("*.safetensors")
    assert max(len(tensor) for key, tensor in load_file(file).items() if "text" not in key) == 2
    expected = run(model, NEW)
    assert torch.equal(run(pyfact.load_adapter(opened(), tmp_path / "ours"), NEW), expected)
    (pool := pyfact.AdapterPool(opened())).load("new", tmp_path / "ours")
    assert_near(pool(input_ids=NEW, adapter_names="new").logits, expected, 2e-5)


def test_save_pretrained_holds_the_rows_and_resumes(opened, tmp_path):
    config = FacTConfig(rank=4, tokens=[7, 50])
    model = zoo.randomize(pyfact.apply(grown(opened()), config))
    model.save_pretrained(tmp_path / "out")
    assert_near(run(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), NEW), run(model, NEW), 2e-5)
    resumed = pyfact.apply(grown(opened(), seed=1), config)
    resumed.load_state_dict(load_file(tmp_path / "out" / "model.safetensors"), strict=False)
    assert torch.equal(run(resumed, NEW), run(model, NEW))
    assert torch.equal(resumed.get_input_embeddings().weight[:50], opened().get_input_embeddings().weight)


@pytest.mark.parametrize("adds", [False, True])
def test_an_export_loads_in_peft_and_here(opened, adds, tmp_path):
    peft = pytest.importorskip("peft")
    make, ids = (lambda seed: grown(opened(), seed), NEW) if adds else (lambda _: opened(), IDS)
    model = zoo.randomize(pyfact.apply(make(0), FacTConfig(rank=4, tokens=[7, 50] if adds else TOKENS)))
    pyfact.export_lora(model, tmp_path / "out")
    theirs = peft.PeftModel.from_pretrained(make(1), tmp_path / "out")
    assert bool(theirs.peft_config["default"].trainable_token_indices) != adds
    for loaded in (theirs, pyfact.load_adapter(make(2), tmp_path / "out")):
        assert_near(run(loaded, ids), run(model, ids), 2e-5)


def test_a_later_resize_is_refused():
    model = adapted("llama")
    assert model.resize_token_embeddings(48, pad_to_multiple_of=10) is model.get_input_embeddings()
    with pytest.raises(ValueError, match="resize first"):
        grown(model)
    assert run(grown(pyfact.remove_adapter(model)), NEW).shape[-1] == 52


@pytest.mark.parametrize(
    "make, options, message",
    [
        (lambda: build("llama"), {"tokens": [50]}, "the id 50, and the table has 50 rows: call resize_token"),
        (lambda: build("llama"), {"tokens": [3], "head": ["lm_head"]}, "head names 'lm_head', which overlaps"),
        (lambda: zoo.build("vit"), {"tokens": [3]}, "needs an embedding of tokens"),
    ],
)
def test_refusals_leave_the_model_as_it_was(make, options, message):
    model = make()
    with pytest.raises(ValueError, match=message):
        pyfact.apply(model, FacTConfig(**options))
    assert all(parameter.requires_grad for parameter in model.parameters()) and not hasattr(model, "pyfact")


@pytest.mark.parametrize("kind", [FacTConfig, UniAdapterConfig])
def test_the_config_checks_its_ids(kind):
    assert kind(tokens=range(3, 0, -1)).tokens == kind(tokens=torch.tensor([1, 3, 2, 1])).tokens == (1, 2, 3)
    assert kind(tokens=[]).tokens is None
    for wrong in (["<tool>"], 5, [1.0], [True], [None]):
        with pytest.raises(TypeError, match="convert_tokens_to_ids"):
            kind(tokens=wrong)
    with pytest.raises(ValueError, match="negative"):
        kind(tokens=[-1])


@pytest.mark.parametrize("how", ["cast", "autocast"])
def test_bf16(how):
    model = adapted("qwen3")
    dense, tables = with_dense_tables("qwen3", model)
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        logits = run(model.bfloat16() if how == "cast" else model)
    assert logits.dtype == torch.bfloat16 and model.pyfact.tokens.embedding.rows.dtype == torch.float32
    assert_near(logits, run(dense), 3 * TOLERANCE[torch.bfloat16])
    assert_same_gradients(model, logits, dense, tables, run(dense), 8 * TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model = adapted("qwen3").train()
    dense, tables = with_dense_tables("qwen3", model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_gradients(model, run(model, use_cache=False), dense, tables, run(dense))


def test_int8_and_copies():
    model = pyfact.quantize(adapted("qwen3"))
    expected = run(model)
    assert zoo.gradients(model, expected)["pyfact.tokens.embedding.rows"].all()
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    zoo.randomize(model, 2)
    assert all(torch.equal(run(each), expected) for each in copies)


def test_generation_is_the_merged_models():
    model = adapted("llama")
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    ours = model.generate(IDS[:1], **options).logits
    assert_near(torch.cat(ours), torch.cat(pyfact.merge(model).generate(IDS[:1], **options).logits), 2e-5)


@pytest.mark.slow
def test_compiled():
    model = adapted("qwen3")
    expected = zoo.gradients(model, run(model))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    zoo.assert_same_gradients(zoo.gradients(compiled, run(compiled)), expected)
