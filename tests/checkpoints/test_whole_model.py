"""The backbone's checkpoint plus the adapter's folder is the model."""

import copy
import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

import pyfact
from pyfact import AdapterError, FacTConfig
from pyfact.models.discovery import roles
from tests import zoo
from tests.checkpoints import series
from tests.checkpoints.series import logits, opened
from tests.oracle import ROOT, assert_near

TT = FacTConfig(rank=2)
PIXELS = zoo.inputs()[0]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backbones")
    series.write_backbones(folder)
    return folder


def nudged(model):
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    return model


def stored_tensors(folder):
    return load_file(next(folder.glob("adapter-*.safetensors")))


@pytest.mark.parametrize("seed", range(12))
def test_any_short_series(root, seed):
    series.check(series.Series(root, seed).run())


@pytest.mark.slow
def test_any_short_series_in_a_fresh_process(tmp_path):
    series.write_backbones(tmp_path)
    for seed in range(100, 200):
        series.Series(tmp_path, seed).run()
    command = [sys.executable, "-m", "tests.checkpoints.series", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.count("checked") == 100, done.stderr[-2000:]


def test_a_plain_adapter_holds_nothing_of_the_backbone(root, tmp_path):
    pyfact.save_adapter(pyfact.apply(opened(root, "tied bias", torch.bfloat16), TT), tmp_path)
    assert all(name.startswith("text.") for name in stored_tensors(tmp_path))


@pytest.mark.parametrize("has_files", [True, False])
def test_added_tokens_cost_their_own_rows(root, has_files, tmp_path):
    shutil.copytree(root / "untied", tmp_path / "untied")
    model = opened(tmp_path, "untied")
    model.resize_token_embeddings(52, mean_resizing=False)
    if not has_files:  # as after from_pretrained(cache_dir=...)
        (tmp_path / "untied" / "model.safetensors").unlink()
    pyfact.save_adapter(nudged(pyfact.apply(model, TT)), tmp_path)
    shapes = {name: list(t.shape) for name, t in stored_tensors(tmp_path).items() if name.startswith("head.")}
    assert shapes == {"head.model.embed_tokens.weight": [2, 32], "head.lm_head.weight": [2 if has_files else 52, 32]}
    loaded = pyfact.load_adapter(opened(root, "untied"), tmp_path)
    assert torch.equal(logits(loaded), logits(model)) and loaded.config.vocab_size == loaded.lm_head.out_features == 52
    assert torch.equal(logits(pyfact.remove_adapter(loaded)), logits(opened(root, "untied")))


@pytest.mark.parametrize("prepare", [copy.deepcopy, lambda model: model], ids=["copied", "as loaded"])
def test_a_pooler_that_the_checkpoint_lacks(root, prepare, tmp_path):
    model = nudged(pyfact.apply(prepare(opened(root, "no pooler")), TT))
    pyfact.save_adapter(model, tmp_path)
    backbone = prepare(opened(root, "no pooler"))  # on AVX2, MKL's sums depend on a weight's alignment
    assert torch.equal(logits(pyfact.load_adapter(backbone, tmp_path)), logits(model))


def test_block_weights_that_the_checkpoint_lacks(root, tmp_path):
    def crossing():
        return hf.BertModel.from_pretrained(root / "tied bias", is_decoder=True, add_cross_attention=True)

    model, inputs = nudged(pyfact.apply(crossing(), TT)), {"encoder_hidden_states": torch.randn(1, 3, 32)}
    pyfact.save_adapter(model, tmp_path)
    loaded = pyfact.load_adapter(crossing(), tmp_path)
    assert torch.equal(*(own(series.tokens(model), **inputs)[0] for own in (loaded, model)))


@pytest.mark.parametrize("is_applied", [False, True])
def test_a_head_outside_the_adapted_submodule(is_applied, tmp_path):
    model, fresh = zoo.build("vit"), zoo.build("vit")
    model.classifier = nn.Linear(32, 2)
    pyfact.apply(model.vit, TT)
    pyfact.save_adapter(nudged(model), tmp_path, labels=["no", "yes"])
    if is_applied:
        pyfact.apply(fresh.vit, TT)
    assert torch.equal(zoo.run(pyfact.load_adapter(fresh, tmp_path)), zoo.run(model))
    assert fresh.config.id2label == {0: "no", 1: "yes"}
    with pytest.raises(AdapterError, match="whose vit was adapted"):
        pyfact.load_adapter(zoo.build("vit").vit, tmp_path)
    with pytest.raises(AdapterError, match="applied to the whole model"):
        pyfact.AdapterPool(zoo.build("vit")).load("a", tmp_path)


class Wrapper(nn.Module):
    def __init__(self, seed):
        super().__init__()
        towers = [zoo.build("vit", own).vit for own in range(2)]
        torch.manual_seed(seed)
        self.fc, self.gain = nn.Linear(32, 3), nn.Parameter(torch.randn(32))
        self.a, self.b = towers

    def forward(self, x):
        return self.fc(self.gain * (self.a(x)[0] + self.b(x)[0])[:, 0])


def test_two_towers_with_adapters_of_their_own(tmp_path):
    model = Wrapper(1)
    plain = model.a(PIXELS)[0] + model.b(PIXELS)[0]
    pyfact.apply(model.a, TT)
    pyfact.apply(model.b, FacTConfig("lora", 3))
    pyfact.save_adapter(nudged(model), tmp_path)
    loaded = pyfact.load_adapter(Wrapper(2), tmp_path)
    assert torch.equal(loaded(PIXELS), model(PIXELS))
    with pyfact.disable_adapter(model):
        assert torch.equal(model.a(PIXELS)[0] + model.b(PIXELS)[0], plain)
    assert_near(pyfact.merge(loaded)(PIXELS), model(PIXELS), 1e-5)
    assert not hasattr(loaded.a, "pyfact") and not hasattr(loaded.b, "pyfact")


def test_what_a_wrapper_registers_first(tmp_path):
    model = nudged(pyfact.apply(Wrapper(1), TT))
    assert model.fc.weight.requires_grad and not model.gain.requires_grad
    pyfact.save_adapter(model, tmp_path)
    assert torch.equal(pyfact.load_adapter(Wrapper(2), tmp_path)(PIXELS), model(PIXELS))


def test_the_problem_type_goes_with_the_head(tmp_path):
    model = zoo.adapted("vit", TT)
    model.config.problem_type = "multi_label_classification"
    pyfact.save_adapter(model, tmp_path)
    loaded = pyfact.load_adapter(zoo.build("vit"), tmp_path)
    assert loaded.config.problem_type == "multi_label_classification"
    assert pyfact.remove_adapter(loaded).config.problem_type is None


def test_what_was_frozen_stays_frozen(tmp_path):
    model = zoo.adapted("vit", TT)
    pyfact.save_adapter(model, tmp_path / "training")
    model.classifier.requires_grad_(False)
    assert not pyfact.load_adapter(model, tmp_path / "training").classifier.weight.requires_grad
    pyfact.save_adapter(model, tmp_path / "frozen")
    assert not pyfact.load_adapter(zoo.build("vit"), tmp_path / "frozen").classifier.weight.requires_grad
    pyfact.save_adapter(model.requires_grad_(False), tmp_path / "serving")
    assert pyfact.load_adapter(zoo.build("vit"), tmp_path / "serving").classifier.weight.requires_grad


def test_disabling_gives_back_what_the_user_unfroze_and_the_statistics():
    model = zoo.build("timm_vit")
    model.patch_embed.proj = nn.Sequential(model.patch_embed.proj, nn.BatchNorm2d(32))
    plain = zoo.run(model.eval())
    pyfact.apply(model, TT).norm.requires_grad_()
    zoo.run(nudged(model).train())
    trained = zoo.run(model.eval())
    for _ in range(2):
        with pyfact.disable_adapter(model):
            assert torch.equal(zoo.run(model.eval()), plain)
            zoo.run(model.train())
    assert torch.equal(zoo.run(model.eval()), trained)
    assert torch.equal(zoo.run(pyfact.remove_adapter(model)), plain)


@pytest.mark.parametrize("name", ["tied", "untied"])
def test_a_later_resize_outlives_the_adapter(root, name):
    model = nudged(pyfact.apply(opened(root, name), FacTConfig(head=["model.embed_tokens"])))
    model.resize_token_embeddings(52, mean_resizing=False)
    ids = torch.tensor([[3, 4]])
    with pyfact.disable_adapter(model):
        assert_near(model(ids).logits[..., :50], opened(root, name)(ids).logits, 1e-6)
    assert logits(pyfact.remove_adapter(model)).shape[-1] == 52


def peft_folder(model, folder, **options):
    peft = pytest.importorskip("peft")
    wrapped = nudged(peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], **options)))
    wrapped.save_pretrained(folder, save_embedding_layers=not options)
    return wrapped


@pytest.mark.filterwarnings("ignore")
def test_what_peft_only_stored_stays_frozen_and_tied(root, tmp_path):
    base = opened(root, "tied")
    base.model.embed_tokens.weight.data += 0.1
    theirs = peft_folder(base, tmp_path)
    model = pyfact.load_adapter(opened(root, "tied"), tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight and not model.lm_head.weight.requires_grad
    assert_near(logits(model), logits(theirs), 1e-5)
    with pytest.raises(ValueError, match="already has a PEFT adapter"):
        pyfact.apply(theirs, TT)


@pytest.mark.filterwarnings("ignore")
def test_a_config_claims_no_tie_that_is_gone(root, tmp_path):
    peft_folder(opened(root, "tied"), tmp_path, modules_to_save=["lm_head"])
    model = pyfact.load_adapter(opened(root, "tied"), tmp_path)
    with pyfact.disable_adapter(model):
        assert model.config.tie_word_embeddings and model.lm_head.weight is model.model.embed_tokens.weight
    expected = logits(model)
    pyfact.merge(model).tie_weights()
    assert not model.config.tie_word_embeddings
    assert_near(logits(model), expected, 1e-5)


def test_a_head_that_the_loaded_folder_lacks_trains_and_is_saved(root, tmp_path):
    def scorer():
        return hf.LlamaForSequenceClassification.from_pretrained(root / "untied", num_labels=1)

    peft_folder(opened(root, "untied"), tmp_path / "peft", task_type="CAUSAL_LM")
    with pytest.warns(UserWarning, match="has no score"):
        model = nudged(pyfact.load_adapter(scorer(), tmp_path / "peft"))
    assert model.score.weight.requires_grad
    pyfact.save_adapter(model, tmp_path / "ours")
    assert torch.equal(logits(pyfact.load_adapter(scorer(), tmp_path / "ours")), logits(model))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("ask", "query", "key", "value", "out")})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(8, 24), "fc2": nn.Linear(24, 8)})

    def forward(self, x):
        for linear in (*self.attn.values(), *self.mlp.values()):
            x = linear(x).tanh()
        return x


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_one_more_name_in_a_table_of_roles_breaks_no_adapter(version, monkeypatch):
    """These files are a promise: never write them again."""
    folder = ROOT / "tests" / "fixtures" / "unnamed-role"
    model = nn.Sequential(Layer(), Layer())
    model.load_state_dict(load_file(folder / "backbone.safetensors"))
    monkeypatch.setitem(roles._IN_ATTENTION, "ask", ("q",))
    assert json.loads((folder / version / "adapter.json").read_bytes())["format_version"] == int(version[1])
    pyfact.load_adapter(model, folder / version)
    assert_near(model(torch.arange(8.0).sin()), torch.tensor(model.pyfact.metadata["output"]), 1e-5)
