"""A model that came from `from_pretrained`, through saves, `state_dict`s and a stock Trainer's checkpoints."""

import copy

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import pyfact

SIZE = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
TEXT = dict(vocab_size=50, max_position_embeddings=32, bos_token_id=1, eos_token_id=2, pad_token_id=0)
IMAGE = dict(image_size=16, patch_size=8)
PIXELS = torch.sin(torch.arange(3 * 3 * 16 * 16) * 0.37).view(3, 3, 16, 16)
IDS = torch.arange(18).view(3, 6) % 40 + 3
KINDS = dict(
    vit=(hf.ViTForImageClassification, hf.ViTConfig(**SIZE, **IMAGE, num_labels=3)),
    dino=(hf.Dinov2ForImageClassification, hf.Dinov2Config(**SIZE, **IMAGE, num_labels=3)),
    bert=(hf.BertForSequenceClassification, hf.BertConfig(**SIZE, **TEXT, num_labels=3)),
    mlm=(hf.BertForMaskedLM, hf.BertConfig(**SIZE, **TEXT)),
    roberta=(hf.RobertaForMaskedLM, hf.RobertaConfig(**SIZE, **TEXT)),
    llama=(hf.LlamaForCausalLM, hf.LlamaConfig(**SIZE, **TEXT)),
)
FACT = pyfact.FacTConfig(rank=4)
BF16 = torch.bfloat16


@pytest.fixture
def base(tmp_path):
    def load(kind, folder=None, **options):
        cls, config = KINDS[kind]
        if not (tmp_path / kind).exists():
            torch.manual_seed(0)
            model = cls(config)
            for parameter in model.parameters():
                if parameter.dim() > 1:
                    nn.init.normal_(parameter, std=max(parameter[0].numel(), 16) ** -0.5)
            model.save_pretrained(tmp_path / kind)
        return cls.from_pretrained(folder or tmp_path / kind, **options)

    return load


@torch.no_grad()
def out(model):
    return model.eval()(PIXELS if model.main_input_name == "pixel_values" else IDS).logits.float()


@torch.no_grad()
def nudge(model, seed=1):
    generator = torch.Generator().manual_seed(seed)
    for parameter in list(model.parameters()):
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


def unfreeze(model, word):
    for name, parameter in model.named_parameters():
        if word in name:
            parameter.requires_grad_(True)
    return model


def same(got, want):
    assert (got - want).norm() < 1e-4 * want.norm()


def round_trip(model, backbone, folder):
    pyfact.save_adapter(model, folder)
    same(out(pyfact.load_adapter(backbone, folder)), out(model))


def trainer(model, folder, cls=hf.Trainer, **options):
    if model.main_input_name == "pixel_values":
        data = [dict(pixel_values=PIXELS[i % 3], labels=i % 3) for i in range(6)]
    else:
        data = [dict(input_ids=IDS[i % 3], labels=IDS[i % 3]) for i in range(6)]
    arguments = hf.TrainingArguments(
        folder,
        max_steps=3,
        learning_rate=0.02,
        save_steps=1,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
        per_device_train_batch_size=2,
        **options,
    )
    return cls(model, arguments, train_dataset=data, eval_dataset=data)


@pytest.mark.parametrize("config", [FACT, pyfact.UniAdapterConfig(bottleneck=8)], ids=["fact", "uniadapter"])
def test_save_pretrained_into_the_backbones_folder_keeps_the_backbone(base, tmp_path, config):
    before = out(base("vit"))
    model = nudge(pyfact.apply(base("vit"), config))
    with pytest.raises(ValueError, match="holds the backbone"):
        model.save_pretrained(tmp_path / "vit")
    same(out(base("vit")), before)
    same(out(pyfact.load_adapter(base("vit"), tmp_path / "vit")), out(model))


def test_save_pretrained_into_a_peft_folder_loads_the_new_adapter(base, tmp_path):
    folder = tmp_path / "lora"
    nudge(peft.get_peft_model(base("llama"), peft.LoraConfig(r=4, target_modules=["q_proj"]))).save_pretrained(folder)
    model = nudge(pyfact.load_adapter(base("llama"), folder), seed=4)
    with pytest.raises(ValueError, match="holds a PEFT adapter"):
        model.save_pretrained(folder)
    same(out(pyfact.load_adapter(base("llama"), folder)), out(model))


def test_state_dict_given_to_the_model_around_an_adapted_submodule(base, tmp_path):
    model = base("dino")
    pyfact.apply(model.dinov2, FACT)
    nudge(model).save_pretrained(tmp_path / "out", state_dict=model.state_dict())
    same(out(base("dino", tmp_path / "out")), out(model))


def test_a_state_dict_round_trip_keeps_a_changed_block_in_the_save(base, tmp_path):
    model = pyfact.apply(base("bert"), FACT)
    model.bert.encoder.layer[1].output.dense.reset_parameters()
    round_trip(model, base("bert"), tmp_path / "first")
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    round_trip(model, base("bert"), tmp_path / "second")


def test_trained_norms_that_come_by_state_dict_are_saved(base, tmp_path):
    trained = nudge(unfreeze(pyfact.apply(base("bert"), FACT), "LayerNorm"))
    model = pyfact.apply(base("bert"), FACT)
    model.load_state_dict(trained.state_dict())
    round_trip(model, base("bert"), tmp_path / "out")


@pytest.mark.parametrize(("kind", "head"), [("mlm", "cls"), ("roberta", "lm_head")])
def test_added_tokens_with_a_named_masked_lm_head(base, tmp_path, kind, head):
    model = base(kind)
    model.resize_token_embeddings(55, mean_resizing=False)
    round_trip(nudge(pyfact.apply(model, pyfact.FacTConfig(rank=4, head=(head,)))), base(kind), tmp_path / "out")


def test_resuming_from_shards_adds_the_update_once(base, tmp_path):
    model = nudge(pyfact.apply(base("llama"), FACT))
    model.save_pretrained(tmp_path / "out", max_shard_size="20KB")
    resumed = pyfact.apply(base("llama"), FACT)
    with pytest.raises(ValueError, match="split into several files"):
        trainer(resumed, tmp_path / "run")._load_from_checkpoint(str(tmp_path / "out"))
    resumed = pyfact.apply(base("llama"), FACT)
    trainer(resumed, tmp_path / "run", pyfact.AdapterTrainer)._load_from_checkpoint(str(tmp_path / "out"))
    same(out(resumed), out(model))


def test_unfrozen_norms_that_transformers_renames_are_not_lost_on_resuming(base, tmp_path):
    model = unfreeze(pyfact.apply(base("vit"), FACT), "layernorm")
    trainer(model, tmp_path / "run").train()
    resumed = unfreeze(pyfact.apply(base("vit"), FACT), "layernorm")
    checkpoint = str(tmp_path / "run/checkpoint-2")
    with pytest.raises(ValueError, match="under other names"):
        trainer(resumed, tmp_path / "run").train(resume_from_checkpoint=checkpoint)
    trainer(resumed, tmp_path / "run", pyfact.AdapterTrainer).train(resume_from_checkpoint=checkpoint)
    same(out(resumed), out(model))


def test_stock_trainer_resumes_fp32_masters_whole(base, tmp_path):
    def make():
        model = pyfact.apply(base("llama", dtype=BF16), FACT)
        model.model.norm.requires_grad_(True)
        return model

    model = make()
    trainer(model, tmp_path / "run").train()
    resumed = make()
    trainer(resumed, tmp_path / "run").train(resume_from_checkpoint=str(tmp_path / "run/checkpoint-2"))
    assert torch.equal(resumed.model.norm.weight, model.model.norm.weight)


def test_load_state_dict_keeps_fp32_masters_whole(base):
    models = [pyfact.apply(base("llama", dtype=BF16), FACT) for _ in range(2)]
    for model in models:
        model.model.norm.requires_grad_(True)
    models[1].load_state_dict(nudge(models[0]).state_dict())
    assert torch.equal(models[1].model.norm.weight.float(), models[0].model.norm.weight)


def test_a_baseline_in_inference_mode_leaves_the_model_trainable(base):
    model = pyfact.apply(base("bert"), FACT)
    model.bert.pooler.requires_grad_(True)
    with torch.inference_mode():
        model(IDS)
    model(IDS).logits.sum().backward()
    assert model.bert.pooler.dense.weight.grad is not None


def test_a_baseline_in_inference_mode_in_bf16(base):
    model = pyfact.apply(base("bert", dtype=BF16), FACT)
    model.bert.pooler.requires_grad_(True)
    with torch.inference_mode():
        model(IDS)
    before = model.bert.pooler.dense.weight.detach().clone()
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    model(IDS).logits.sum().backward()
    optimiser.step()
    assert not torch.equal(model.bert.pooler.dense.weight, before)


def test_merged_save_over_an_earlier_one_leaves_no_stale_adapter(base, tmp_path):
    model = nudge(pyfact.apply(base("vit"), FACT))
    model.save_pretrained(tmp_path / "out")
    want = out(nudge(model, seed=3))
    pyfact.merge(model).save_pretrained(tmp_path / "out")
    same(out(base("vit", tmp_path / "out")), want)
    with pytest.raises(pyfact.AdapterError, match="may be older"):
        pyfact.load_adapter(base("vit"), tmp_path / "out")


def test_model_dtype_stays_half_when_the_embedding_trains(base, tmp_path):
    model = pyfact.apply(base("llama", dtype=BF16), FACT)
    model.get_input_embeddings().requires_grad_(True)
    model(IDS)
    model.generate(IDS, max_new_tokens=2, cache_implementation="static")
    assert model.dtype == model.model.dtype == BF16
    assert model(inputs_embeds=torch.randn(1, 4, 32).to(model.dtype)).logits.dtype == BF16
    assert copy.deepcopy(model).half().dtype == torch.float16
    assert pyfact.merge(model).float().dtype == torch.float32


def test_save_pretrained_keeps_bf16_when_the_embedding_trains(base, tmp_path):
    model = pyfact.apply(base("llama", dtype=BF16), FACT)
    model.get_input_embeddings().requires_grad_(True)
    model(IDS)
    model.save_pretrained(tmp_path / "out")
    assert base("llama", tmp_path / "out").dtype == BF16


def test_a_wrapper_reads_the_weight_of_a_layer_inside_its_head(base):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = base("bert").bert
            self.head = nn.Sequential(nn.Linear(32, 4))

        def forward(self, ids):
            return self.encoder(ids)[0] @ self.head[0].weight.T

    assert pyfact.apply(Wrapper().to(BF16), FACT)(IDS).dtype == BF16
