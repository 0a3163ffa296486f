import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import pyfact
from pyfact import AdapterError, FacTConfig, UniAdapterConfig
from pyfact.checkpoints import format as adapter_format
from tests import zoo
from tests.oracle import ROOT, assert_near

AUTHORS = UniAdapterConfig(3, bias=True, input_norm=True, cross_norm=True, kv_rank=2)


def snapshot(model):
    tensors = {name: (p.requires_grad, p.tolist()) for name, p in model.named_parameters()}
    modules = [(type(m), "forward" in vars(m), len(m._forward_hooks)) for m in model.modules()]
    return tensors, modules, model.config.id2label


@pytest.mark.slow_if(
    name=["deit", "dinov2_swiglu", "siglip", "roberta", "blip_captioning", "timm_vit_scaled", "timm_swin"]
)
@pytest.mark.parametrize(
    "name, config",
    [
        *((name, FacTConfig("tucker", (2, 3, 4), scale=0.5)) for name in zoo.BUILDERS),
        ("timm_vit", FacTConfig("matrix_batch", 2, roles=("q", "v"))),
        ("dinov2", UniAdapterConfig(4, activation="gelu")),
        ("blip_vqa", AUTHORS),
        ("blip_retrieval", UniAdapterConfig(4, share=False, query_residual=False)),
    ],
)
def test_round_trip(name, config, tmp_path):
    model = zoo.trained(name, config)
    pyfact.save_adapter(model, tmp_path / "my rün")
    loaded = pyfact.load_adapter(zoo.build(name), str(tmp_path / "my rün"))
    assert loaded.pyfact.config == config
    assert torch.equal(zoo.run(loaded), zoo.run(model))
    assert [p.requires_grad for p in loaded.parameters()] == [p.requires_grad for p in model.parameters()]


@pytest.mark.parametrize("method, name", [("fact", "vit"), ("uniadapter", "blip_retrieval")])
def test_format_version_1_still_opens(method, name):
    """These files are a promise: never write them again."""
    folder = ROOT / "tests" / "fixtures" / f"v1-{method}"
    model = zoo.build(name)
    backbone = load_file(folder / "backbone.safetensors")
    expected = backbone.pop("expected")
    model.load_state_dict(backbone)
    pixels, ids = backbone_inputs()
    pyfact.load_adapter(model, folder)
    assert_near(model(pixels).logits if name == "vit" else model(ids, pixels).itm_score, expected, 1e-5)


@pytest.mark.parametrize("folder", ["v1-fact", "mixture/v2"])
def test_a_file_without_init_started_by_xavier_whatever_the_default(folder, monkeypatch):
    defaults = tuple("authors" if value == "xavier" else value for value in FacTConfig.__init__.__defaults__)
    monkeypatch.setattr(FacTConfig.__init__, "__defaults__", defaults)
    assert adapter_format.read(ROOT / "tests" / "fixtures" / folder).config.init == "xavier"


def backbone_inputs():
    return torch.arange(2 * 3 * 16 * 16.0).sin().view(2, 3, 16, 16), torch.arange(3, 13).view(2, 5)


def test_swapping_leaves_nothing_of_the_last(tmp_path):
    tasks = [
        zoo.trained("vit", FacTConfig(rank=4), ["a", "b", "c", "d", "$e$ [f]"], seed=1),
        zoo.trained("vit", FacTConfig(rank=4), ["x", "y"], seed=2),
        zoo.trained("vit", UniAdapterConfig(4), seed=3),
        zoo.trained("vit", FacTConfig("matrix_batch", 2, roles=["q"], head=[]), seed=4),
    ]
    for index, task in enumerate(tasks):
        pyfact.save_adapter(task, tmp_path / str(index))
    model = zoo.build("vit")
    pristine, plain_output = snapshot(model), zoo.run(model)
    for index in (0, 1, 2, 3, 0):
        pyfact.load_adapter(model, tmp_path / str(index))
        assert snapshot(model) == snapshot(tasks[index])
        with pyfact.disable_adapter(model):
            assert torch.equal(zoo.run(model), plain_output) and model.config.id2label == pristine[2]
        assert torch.equal(zoo.run(model), zoo.run(tasks[index]))
        assert model(zoo.inputs()[0], labels=torch.tensor([0, 1, 0])).loss.isfinite()
    assert snapshot(pyfact.remove_adapter(model)) == pristine


def test_loading_the_same_config_keeps_an_optimisers_tensors(tmp_path):
    pyfact.save_adapter(zoo.trained("vit", FacTConfig()), tmp_path)
    model = pyfact.apply(zoo.build("vit"), FacTConfig())
    before = [id(p) for p in model.parameters()]
    assert [id(p) for p in pyfact.load_adapter(model, tmp_path).parameters()] == before


def test_labels_and_metadata_of_a_timm_model(tmp_path):
    pyfact.save_adapter(zoo.trained("timm_vit", FacTConfig()), tmp_path, labels=["a", "b", "ç"], metadata={"size": 16})
    holder = pyfact.load_adapter(zoo.timm_vit().requires_grad_(False), tmp_path, check_base=False).pyfact
    assert (holder.labels, holder.metadata) == (["a", "b", "ç"], {"size": 16})


def tensor_file(folder):
    return next(folder.glob("*.safetensors"))


def describe(**changes):
    def edit(folder):
        description = json.loads((folder / "adapter.json").read_bytes())
        description["config"] |= changes.get("config", {})
        (folder / "adapter.json").write_text(
            json.dumps(description | {k: v for k, v in changes.items() if k != "config"})
        )

    return edit


def rewrite(changes):
    def edit(folder):
        tensors = {name: t.clone() for name, t in load_file(tensor_file(folder)).items()} | changes
        save_file({name: t for name, t in tensors.items() if t is not None}, tensor_file(folder))

    return edit


def edit_bytes(change):
    return lambda folder: tensor_file(folder).write_bytes(change(tensor_file(folder).read_bytes()))


@pytest.mark.parametrize("loaded_before", [None, FacTConfig(rank=4), UniAdapterConfig(2)])
@pytest.mark.parametrize(
    "damage, message",
    [
        (describe(format_version=4), "format version 4.*upgrade"),
        (describe(format="other"), "not written by pyfact"),
        (describe(method="magic"), "method 'magic' is unknown"),
        (describe(tensors="../x.safetensors"), "same folder"),
        (describe(labels=["one"]), "1 labels for a head of 3"),
        (describe(labels=7), "'labels' is missing or of the wrong type"),
        (describe(config={"rank": 10**12}), "rank must be from 1 to 128"),
        (describe(config={"rank": 5}), "has shape"),
        (describe(config={"surprise": 1}), "surprise"),
        (describe(families=["swin"]), "for a swin backbone"),
        (lambda folder: (folder / "adapter.json").write_text("{"), "cannot read .*adapter.json"),
        (lambda folder: (folder / "adapter.json").rename(folder / "adapter_config.json"), "PEFT adapter"),
        (lambda folder: tensor_file(folder).unlink(), "missing or damaged"),
        (edit_bytes(lambda data: data[:-9]), "missing or damaged"),
        (edit_bytes(lambda data: data[:-4] + bytes([data[-4] ^ 1]) + data[-3:]), "checksum"),
        (rewrite({"vision.layer1.q.core": None}), "missing vision.layer1.q.core"),
        (rewrite({"head.classifier.bias": None}), "missing head.classifier.bias"),
        (rewrite({"vision.layer2.q.core": torch.zeros(1)}), "holds vision.layer2.q.core"),
        (rewrite({"vision.stage0.u": torch.full((32, 4), torch.nan)}), "vision.stage0.u holds NaN"),
        (rewrite({"vision.stage0.u": torch.zeros(32, 4).long()}), "dtype torch.int64"),
    ],
)
def test_a_bad_adapter_is_refused_and_changes_nothing(damage, message, loaded_before, tmp_path):
    pyfact.save_adapter(zoo.trained("vit", FacTConfig(rank=4)), tmp_path)
    damage(tmp_path)
    model = zoo.build("vit") if loaded_before is None else zoo.trained("vit", loaded_before, ["p", "q"], seed=7)
    before = snapshot(model)
    with pytest.raises(AdapterError, match=message):
        pyfact.load_adapter(model, tmp_path)
    assert snapshot(model) == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_description_saved_on_windows(encoding, tmp_path):
    pyfact.save_adapter(zoo.trained("vit", FacTConfig()), tmp_path)
    file = tmp_path / "adapter.json"
    file.write_text(file.read_text("utf-8"), encoding, newline="\r\n")
    assert pyfact.load_adapter(zoo.build("vit"), tmp_path).config.id2label[2] == "émeu"


def test_other_weights_of_the_same_shape(tmp_path):
    model, other = zoo.trained("vit", FacTConfig()), zoo.build("vit", seed=9)
    model.name_or_path = "acme/first"
    pyfact.save_adapter(model, tmp_path)
    with pytest.raises(AdapterError, match="weights differ"):
        pyfact.load_adapter(other, tmp_path)
    other.name_or_path = "acme/second"
    with pytest.raises(AdapterError, match="trained on the backbone acme/first, and this is acme/second"):
        pyfact.load_adapter(other, tmp_path)
    moved = zoo.build("vit").bfloat16()
    moved.name_or_path = "a/local/copy"
    assert pyfact.load_adapter(moved, tmp_path).pyfact.vision.stage0.u.dtype == torch.float32


@pytest.mark.parametrize("fails_at", [0, 1])
def test_an_interrupted_save_keeps_the_last_adapter(fails_at, tmp_path, monkeypatch):
    old, new, replace, calls = zoo.trained("vit", FacTConfig()), zoo.trained("vit", FacTConfig(rank=3)), os.replace, []
    pyfact.save_adapter(old, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")

    def interrupted(*args):
        if len(calls) == fails_at:
            raise KeyboardInterrupt
        calls.append(replace(*args))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupted)
        pyfact.save_adapter(new, tmp_path)
    assert torch.equal(zoo.run(pyfact.load_adapter(zoo.build("vit"), tmp_path)), zoo.run(old))
    pyfact.save_adapter(zoo.trained("vit", FacTConfig(rank=2)), tmp_path)
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".json", ".safetensors", ".txt"]


def test_saves_and_loads_at_once_always_find_a_whole_adapter(tmp_path):
    models = [zoo.trained("vit", FacTConfig(rank=2), seed=seed) for seed in (1, 2)]
    pyfact.save_adapter(models[0], tmp_path)
    with ThreadPoolExecutor(3) as threads:
        saves = [threads.submit(lambda m: [pyfact.save_adapter(m, tmp_path) for _ in range(10)], m) for m in models]
        while not all(save.done() for save in saves):
            assert not adapter_format.read(tmp_path).damaged
        assert [len(save.result()) for save in saves] == [10, 10]
    loaded = zoo.run(pyfact.load_adapter(zoo.build("vit"), tmp_path))
    assert any(torch.equal(loaded, zoo.run(model)) for model in models)
    assert len(list(tmp_path.iterdir())) == 2


def test_metadata_that_no_load_would_read_replaces_nothing(tmp_path):
    model = zoo.trained("vit", FacTConfig())
    pyfact.save_adapter(model, tmp_path)
    with pytest.raises(ValueError, match="not saving: with this metadata"):
        pyfact.save_adapter(model, tmp_path, metadata={"notes": "x" * 2**24})
    assert torch.equal(zoo.run(pyfact.load_adapter(zoo.build("vit"), tmp_path)), zoo.run(model))


def test_what_a_killed_save_left_is_cleared(tmp_path):
    (tmp_path / ".adapter-0123abcd.safetensors.7dc5cf3f.part").write_text("half")
    pyfact.save_adapter(zoo.trained("vit", FacTConfig()), tmp_path)
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".json", ".safetensors"]


def test_a_deeper_backbone_is_refused(tmp_path):
    pyfact.save_adapter(zoo.trained("vit", FacTConfig()), tmp_path)
    deeper = hf.ViTForImageClassification(hf.ViTConfig(**zoo.SIZE | {"num_hidden_layers": 3}, **zoo.IMAGE))
    with pytest.raises(AdapterError, match="missing the factors of .*2: it is for 2 blocks"):
        pyfact.load_adapter(deeper, tmp_path, check_base=False)


def test_what_cannot_be_saved(tmp_path):
    model = zoo.trained("vit", FacTConfig())
    model.pyfact.vision.stage0.u.data[0, 0] = torch.inf
    with pytest.raises(ValueError, match="not saving: vision.stage0.u"):
        pyfact.save_adapter(model, tmp_path)
    with pytest.raises(ValueError, match="has no adapter"):
        pyfact.save_adapter(zoo.build("vit"), tmp_path)


def test_a_hub_id(tmp_path, monkeypatch):
    """The real client, offline, on a cache that holds the repository."""
    from huggingface_hub import constants

    model, commit, repository = zoo.trained("vit", FacTConfig()), "0" * 40, tmp_path / "models--acme--pets"
    pyfact.save_adapter(model, tmp_path / "saved")
    shutil.copytree(tmp_path / "saved", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(zoo.run(pyfact.load_adapter(zoo.build("vit"), "acme/pets")), zoo.run(model))
    for missing in ("acme/other", tmp_path / "nothing"):
        with pytest.raises(FileNotFoundError, match="no .*folder"):
            pyfact.load_adapter(model, missing)


@pytest.mark.parametrize("version", ["5.17", "5.27"])
def test_an_adapter_saved_under_another_transformers(version):
    """DINOv2's module names differ between the two, and 5.17 fuses SwiGLU's gate and up."""
    folder = ROOT / "tests" / "fixtures" / "dinov2-swiglu"
    model = pyfact.load_adapter(hf.AutoModelForImageClassification.from_pretrained(folder), folder / version)
    assert_near(model(backbone_inputs()[0]).logits, torch.tensor(model.pyfact.metadata["logits"]), 1e-5)
