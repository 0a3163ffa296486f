"""AdapterTrainer mixed with TRL's trainers. While policy and reference agree, DPO's loss is ln 2 and the KL is 0."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from pyfact.backends.cpp import Cpp
from pyfact.compat import trl as compat
from tests import architectures, zoo
from tests.integration.test_quantised import KINDS, quantised
from tests.integration.test_trainer import with_gpus
from tests.oracle import assert_near
from tests.words import tokenizer

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

LORA = FacTConfig("lora", 4)
LN_2 = pytest.approx(math.log(2), abs=1e-5)
IDS = zoo.inputs()[1]
PROMPTS = [{"prompt": f"w{i} w2 "} for i in range(4)]
PAIRS = [row | {"chosen": f"w3 w{i + 5} w9", "rejected": f"w{i + 20} w7 w1"} for i, row in enumerate(PROMPTS)]
ONLINE = {"num_generations": 4, "max_completion_length": 8, "beta": 0.04}
TASKS = {
    "SFT": ([{"text": row["prompt"] + row["chosen"]} for row in PAIRS], {}),
    "DPO": (PAIRS, {}),
    "KTO": (PAIRS, {}),
    "GRPO": (PROMPTS, ONLINE),
    "RLOO": (PROMPTS, ONLINE),
}
RUN = {
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "disable_tqdm": True,
    "logging_steps": 1,
    "max_steps": 2,
    "save_strategy": "no",
    "per_device_train_batch_size": 4,
    "learning_rate": 0.01,
}


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "true")


def length(completions, **_):
    return [float(len(completion)) for completion in completions]


def trainer_for(task, model, folder, extras=(), **options):
    rows, usual = TASKS[task]
    mixed = type("Mixed", (pyfact.AdapterTrainer, getattr(trl, f"{task}Trainer")), {})
    return mixed(
        model,
        args=getattr(trl, f"{task}Config")(str(folder), **RUN | usual | options),
        processing_class=tokenizer(),
        **{"train_dataset": datasets.Dataset.from_list(rows)}
        | ({"reward_funcs": length} if usual is ONLINE else {})
        | dict(extras),
    )


def logged(trainer, key, resume=None):
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def policy(config=LORA, seed=1):
    """As if it had been fine-tuned. It has no checkpoint from which a second backbone could be loaded."""
    return architectures.adapted("qwen3", config, seed)


@torch.no_grad()
def logits(model):
    return model.eval()(IDS).logits


def assert_shares_the_backbone(trainer):
    theirs = dict(trainer.ref_model.named_parameters())
    for name, parameter in trainer.model.named_parameters():
        assert (theirs[name].data_ptr() == parameter.data_ptr()) != parameter.requires_grad, name


@pytest.mark.parametrize(
    "task, key, start, config",
    [
        ("DPO", "loss", math.log(2), LORA),
        ("DPO", "loss", math.log(2), FacTConfig(rank=4, head=["lm_head", "model.norm"])),
        ("DPO", "loss", math.log(2), UniAdapterConfig(4)),
        ("DPO", "loss", math.log(2), FacTConfig("dora", 4, tokens=[5, 7, 9])),
        ("KTO", "loss", 0.5, LORA),
        ("GRPO", "kl", 0, LORA),
        ("RLOO", "kl", 0, LORA),
    ],
)
def test_the_reference_is_the_policy_at_the_start(task, key, start, config, tmp_path):
    model = policy(config)
    before = logits(model)
    trainer = trainer_for(task, model, tmp_path)
    first, second = logged(trainer, key)
    assert first == pytest.approx(start, abs=1e-5)
    assert second != pytest.approx(start, abs=1e-4)
    assert_near(logits(trainer.ref_model), before, 1e-6)
    assert_shares_the_backbone(trainer)


def save(model, folder):
    pyfact.save_adapter(model, folder)
    return folder


def test_dpo_after_sft_equals_trl_with_a_whole_copy_as_reference(tmp_path):
    model = policy()
    first, *_, last = logged(trainer_for("SFT", model, tmp_path, max_steps=4), "loss")
    assert last < first
    theirs = pyfact.load_adapter(architectures.build("qwen3"), save(model, tmp_path / "sft"))
    stock = trl.DPOTrainer(
        theirs,
        pyfact.merge(copy.deepcopy(theirs)),
        trl.DPOConfig(str(tmp_path), **RUN),
        train_dataset=datasets.Dataset.from_list(PAIRS),
        processing_class=tokenizer(),
    )
    before = logits(model)
    trainer = trainer_for("DPO", model, tmp_path)
    assert logged(trainer, "loss") == pytest.approx(logged(stock, "loss"), abs=1e-4)
    assert_near(logits(trainer.ref_model), before, 1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_a_quantised_backbone_is_shared(kind, tmp_path):
    model = quantised("llama", kind, tmp_path)
    model.lm_head = torch.nn.Linear(64, 64, bias=False)  # TRL cannot read a quantised one
    zoo.randomize(pyfact.apply(model, LORA))
    trainer = trainer_for("DPO", model, tmp_path)
    assert logged(trainer, "loss")[0] == LN_2
    ours, theirs = (each.model.layers[0].mlp.up_proj for each in (model, trainer.ref_model))
    assert ours.weight is theirs.weight


def test_the_factors_stay_fp32_on_four_bits(tmp_path):
    model = zoo.randomize(pyfact.apply(quantised("llama", "bitsandbytes nf4", tmp_path), LORA))
    before = copy.deepcopy(model.pyfact.state_dict())
    trainer = trainer_for("DPO", model, tmp_path, bf16=True)
    torch.testing.assert_close(model.pyfact.state_dict(), before, rtol=0, atol=0)
    assert logged(trainer, "loss")[0] == LN_2


def test_a_tied_head_in_fp32_leaves_the_reference_in_bf16(tmp_path):
    model = zoo.randomize(pyfact.apply(architectures.build("qwen3").bfloat16(), LORA))
    assert logged(trainer_for("GRPO", model, tmp_path, cast_lm_head_to_fp32=True, max_steps=1), "kl")[0] < 1e-5


@pytest.mark.parametrize(
    "task, key, options", [("DPO", "loss", {}), ("DPO", "loss", {"precompute_ref_log_probs": True}), ("GRPO", "kl", {})]
)
def test_a_checkpoint_keeps_the_reference(task, key, options, tmp_path):
    options = options | {"max_steps": 3, "save_strategy": "steps", "save_steps": 1}
    unbroken = logged(trainer_for(task, policy(), tmp_path / "unbroken", **options), key)
    resumed = trainer_for(task, policy(seed=2), tmp_path / "resumed", **options)
    assert logged(resumed, key, tmp_path / "unbroken" / "checkpoint-1") == pytest.approx(unbroken, abs=1e-5)
    assert_near(logits(resumed.ref_model), logits(policy()), 1e-6)
    assert_shares_the_backbone(resumed)


def test_the_reference_follows_what_happens_before_training(tmp_path):
    model = policy()
    trainer = trainer_for("DPO", model, tmp_path)
    pyfact.load_adapter(model, save(policy(seed=2), tmp_path / "other"))
    model.model.embed_tokens.requires_grad_()
    assert logged(trainer, "loss")[0] == LN_2
    assert_near(logits(trainer.ref_model), logits(policy(seed=2)), 1e-6)
    trainer = trainer_for("DPO", model, tmp_path)
    pyfact.load_adapter(model, save(policy(FacTConfig("lora", 2)), tmp_path / "smaller"))
    with pytest.raises(ValueError, match="before making the trainer"):
        trainer.train()


def test_a_given_reference_is_kept_and_none_is_made_without_need(tmp_path):
    given = architectures.build("qwen3")
    assert trainer_for("DPO", policy(), tmp_path, {"ref_model": given}).ref_model is given
    assert trainer_for("GRPO", policy(), tmp_path, beta=0.0).ref_model is None


def test_disable_dropout_reaches_the_adapter(tmp_path):
    dropping = FacTConfig("lora", 4, dropout=0.5)
    assert logged(trainer_for("DPO", policy(dropping), tmp_path, disable_dropout=False), "loss")[0] != LN_2
    assert logged(trainer_for("DPO", policy(dropping), tmp_path), "loss")[0] == LN_2


@pytest.mark.parametrize(
    "task, extras, options, message",
    [
        ("DPO", {}, {"sync_ref_model": True}, "average of factors"),
        ("GRPO", {}, {"use_vllm": True}, "without the adapter"),
        ("SFT", {"peft_config": object()}, {}, "would add a second"),
    ],
)
def test_what_would_train_another_model_is_refused(task, extras, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        trainer_for(task, policy(), tmp_path, extras, **options)


def test_an_update_of_the_lm_head_is_refused(tmp_path):
    peft = pytest.importorskip("peft")
    theirs = peft.get_peft_model(architectures.build("llama"), peft.LoraConfig(target_modules=["q_proj", "lm_head"]))
    theirs.save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(ValueError, match="updates the LM head"):
        trainer_for("SFT", pyfact.load_adapter(architectures.build("llama"), tmp_path), tmp_path)


def test_several_visible_gpus_keep_the_rows_of_a_step(tmp_path, monkeypatch):
    expected = logged(trainer_for("DPO", policy(), tmp_path), "loss")
    with_gpus(monkeypatch, 2)
    with pytest.warns(UserWarning, match="one of the 2 visible GPUs"):
        trainer = trainer_for("DPO", policy(), tmp_path, per_device_train_batch_size=2)
    assert logged(trainer, "loss") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("tokens", [None, [2, 7, 9]])
@pytest.mark.parametrize("name", ["qwen3", "gemma2"])
@pytest.mark.slow_if(name=["qwen3"])
def test_sft_takes_the_fused_loss_on_the_labelled_rows_and_logs_what_trl_does(name, tokens, tmp_path, monkeypatch):
    rows = [{"prompt": "w1 w2 " * (i + 1), "completion": f"w{i + 3} w3 w3"} for i in range(4)]
    extras = dict.fromkeys(["train_dataset", "eval_dataset"], datasets.Dataset.from_list(rows))
    ignored, loss = [], Cpp.loss
    monkeypatch.setattr(Cpp, "loss", lambda *args: (ignored.append((args[1].labels == -100).sum()), loss(*args))[1])
    logs = []
    for has_hook in (False, True):
        model = architectures.adapted(name, FacTConfig("lora", 4, tokens=tokens))
        model.config.final_logit_softcapping = 2.0 if name == "gemma2" else None
        if has_hook:
            model.lm_head.register_forward_hook(lambda *_: None)
        trainer = trainer_for("SFT", model, tmp_path, extras, max_steps=4, eval_strategy="steps", eval_steps=4)
        trainer.train()
        keys = [start + key for start in ("", "eval_") for key in ("loss", "entropy", "mean_token_accuracy")]
        logs.append({k: [e[k] for e in trainer.state.log_history if k in e] for k in [*keys, "grad_norm"]})
        assert len(ignored) == 5 and min(ignored) > 0
    assert max(logs[0]["mean_token_accuracy"]) > 0
    assert logs[0] == {key: pytest.approx(values, rel=1e-3) for key, values in logs[1].items()}


@pytest.mark.parametrize(("newer", "is_ours"), [(None, True), (7, False)])
def test_an_argument_that_a_later_trl_adds_is_left_to_trl_once_it_is_used(newer, is_ours, monkeypatch):
    names = ", ".join(compat.Request._fields)
    later = SimpleNamespace(forward=eval(f"lambda ctx, {names}, newer=None: None"), apply=lambda *given: given[-1])
    monkeypatch.setattr(trl.trainer.utils, compat.FUNCTION, later)
    with compat.asking_first(lambda request: compat.Answer(request.hidden)):
        result = getattr(trl.trainer.utils, compat.FUNCTION).apply(*compat.Request._fields, newer)
    assert result == (compat.Answer("hidden") if is_ours else 7)


def test_a_trl_whose_loss_is_unknown_is_named(monkeypatch):
    monkeypatch.delattr(trl.trainer.utils, compat.FUNCTION)
    with pytest.warns(UserWarning, match="does not know the loss of this TRL"):
        compat.asking_first(lambda request: None)


@pytest.mark.parametrize("task", ["SFT", "DPO"])
def test_trl_trains_a_heads_rows_as_it_trains_a_whole_head(task, tmp_path):
    tokens = [7, 9, 13]
    model = pyfact.apply(architectures.build("llama"), FacTConfig("lora", 4, tokens=tokens))
    whole = pyfact.apply(architectures.build("llama"), FacTConfig("lora", 4, head=["lm_head"]))
    for each in (model, whole):
        trainer_for(task, each, tmp_path, max_steps=1, optim="sgd", learning_rate=1.0, max_grad_norm=0).train()
    start = architectures.build("llama").lm_head.weight[tokens]
    assert_near(model.pyfact.tokens.head.rows - start, whole.lm_head.weight[tokens] - start, 1e-4)


def test_a_pair_that_the_head_shares_with_its_table_reaches_trl(tmp_path):
    peft = pytest.importorskip("peft")
    options = peft.LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True, init_lora_weights=False)
    peft.get_peft_model(architectures.build("qwen3"), options).save_pretrained(tmp_path, save_embedding_layers=False)
    model = pyfact.load_adapter(architectures.build("qwen3"), tmp_path)
    merged = pyfact.apply(pyfact.merge(copy.deepcopy(model)), LORA)
    ours, expected = (logged(trainer_for("SFT", each, tmp_path, max_steps=1), "loss") for each in (model, merged))
    assert ours == pytest.approx(expected, rel=1e-4)
