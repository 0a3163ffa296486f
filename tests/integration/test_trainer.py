import subprocess
import sys

import pytest
import torch
import transformers as hf

import pyfact
from pyfact import FacTConfig, UniAdapterConfig
from tests import architectures, mixtures, zoo
from tests.oracle import ROOT, assert_near

DROPPING = FacTConfig("tucker", 4, dropout=0.3)
DATA = [{"pixel_values": pixels, "labels": index % 3} for index, pixels in enumerate(zoo.inputs(16)[0])]


def arguments(folder, cls=hf.TrainingArguments, **others):
    options = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 1e-2}
    return cls(folder, **options | others, use_cpu=True, report_to=[], disable_tqdm=True)


def train(trainer, config, folder, seed=1, resume=None):
    model = zoo.adapted("vit", config, seed)
    trainer(model, arguments(folder), train_dataset=DATA).train(resume_from_checkpoint=resume and str(resume))
    return zoo.run(model.eval())


@pytest.mark.parametrize("config", [DROPPING, UniAdapterConfig(4)])
@pytest.mark.parametrize("first, second", [("plain", "plain"), ("ours", "ours"), ("plain", "ours")])
def test_a_resumed_run_equals_an_unbroken_one(first, second, config, tmp_path):
    trainers = {"plain": hf.Trainer, "ours": pyfact.AdapterTrainer}
    unbroken = train(trainers[first], config, tmp_path / "unbroken")
    assert not torch.allclose(unbroken, zoo.run(zoo.adapted("vit", config)), atol=1e-2)
    resumed = train(trainers[second], config, tmp_path / "resumed", 2, tmp_path / "unbroken" / "checkpoint-3")
    assert_near(resumed, unbroken, 1e-5)


def test_a_run_resumes_however_the_new_model_was_drawn(tmp_path):
    unbroken = train(pyfact.AdapterTrainer, FacTConfig(init="xavier"), tmp_path)
    resumed = train(pyfact.AdapterTrainer, FacTConfig(init="authors"), tmp_path / "b", 2, tmp_path / "checkpoint-3")
    assert_near(resumed, unbroken, 1e-5)


@pytest.mark.parametrize("first", [hf.Trainer, pyfact.AdapterTrainer])
@pytest.mark.slow_if(first=[hf.Trainer])
def test_dora_tokens_and_experts_resume(first, tmp_path):
    data = [{"input_ids": ids, "labels": ids} for ids in mixtures.IDS.repeat(4, 1)]
    config = FacTConfig("dora", 2, tokens=mixtures.IDS[0, :3])

    def trained(trainer, folder, seed, resume=None):
        model = mixtures.adapted("qwen3_moe", config, seed=seed)
        options = arguments(folder, max_steps=2, save_steps=1, gradient_checkpointing=True)
        trainer(model, options, train_dataset=data).train(resume_from_checkpoint=resume)
        return mixtures.run(model.eval())

    unbroken = trained(first, tmp_path, 1)
    assert not torch.allclose(unbroken, mixtures.run(mixtures.adapted("qwen3_moe", config)), atol=1e-2)
    assert_near(trained(first, tmp_path / "resumed", 2, str(tmp_path / "checkpoint-1")), unbroken, 1e-5)


def test_a_checkpoint_is_an_adapter_without_the_backbone(tmp_path):
    expected, folder = train(pyfact.AdapterTrainer, DROPPING, tmp_path), tmp_path / "checkpoint-6"
    model = pyfact.load_adapter(zoo.build("vit"), folder)
    assert torch.equal(zoo.run(model), expected)
    (tensors,) = folder.glob("*.safetensors")
    assert tensors.stat().st_size < 4 * sum(p.numel() for p in model.parameters() if p.requires_grad) + 4096
    with pytest.raises(pyfact.AdapterError, match="cannot resume .*format='tucker'"):
        train(pyfact.AdapterTrainer, FacTConfig(), tmp_path / "other", resume=folder)


def test_the_best_model_is_loaded_at_the_end(tmp_path):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 3}
    wrong = [row | {"labels": (row["labels"] + 1) % 3} for row in DATA]  # so that training only does harm
    trainer = pyfact.AdapterTrainer(
        model_init=lambda: zoo.adapted("vit", FacTConfig()),
        args=arguments(tmp_path, **best, metric_for_best_model="loss", greater_is_better=True),
        train_dataset=wrong,
        eval_dataset=wrong,
    )
    trainer.train()
    first, last = (zoo.run(pyfact.load_adapter(zoo.build("vit"), tmp_path / f"checkpoint-{step}")) for step in (3, 6))
    assert torch.equal(zoo.run(trainer.model.eval()), first)
    assert not torch.equal(first, last)


def test_it_mixes_with_other_trainers_and_saves_the_processor(tmp_path):
    class Both(pyfact.AdapterTrainer, hf.Seq2SeqTrainer):
        pass

    model = architectures.adapted("t5", FacTConfig())
    data = [{"input_ids": ids, "labels": ids} for ids in architectures.inputs("t5")["input_ids"]]
    options = arguments(tmp_path, hf.Seq2SeqTrainingArguments, max_steps=1)
    trainer = Both(model, options, train_dataset=data, processing_class=hf.ByT5Tokenizer())
    trainer.train()
    trainer.save_model()
    assert (tmp_path / "tokenizer_config.json").is_file()
    loaded = pyfact.load_adapter(architectures.build("t5"), tmp_path)
    assert torch.equal(architectures.run("t5", loaded), architectures.run("t5", model.eval()))


def test_a_push_has_the_adapter_to_upload(tmp_path, monkeypatch):
    trainer, found = pyfact.AdapterTrainer(zoo.adapted("vit", DROPPING), arguments(tmp_path)), []
    trainer.push_in_progress = None
    monkeypatch.setattr(hf.Trainer, "_push_from_checkpoint", lambda *_: found.extend(tmp_path.glob("adapter*")))
    trainer._push_from_checkpoint(str(tmp_path / "checkpoint-1"))
    assert sorted(file.suffix for file in found) == [".json", ".safetensors"]


def with_gpus(monkeypatch, count):
    """Arguments made from now on count this many GPUs, and still compute on the CPU."""
    finish = hf.TrainingArguments.__post_init__

    def counting(self):
        finish(self)
        self._n_gpu = count

    monkeypatch.setattr(hf.TrainingArguments, "__post_init__", counting)


def spread(outputs, labels, num_items_in_batch=None):
    """A loss that compares the rows of a batch."""
    return -outputs.logits.std(0).sum()


@pytest.mark.parametrize("loss, rows_at_once", [(None, 4), (spread, 8)])
def test_several_visible_gpus_give_the_result_of_their_whole_batch(loss, rows_at_once, tmp_path, monkeypatch):
    def trained(batch):
        options = arguments(tmp_path, max_steps=-1, per_device_train_batch_size=batch, optim="sgd", save_strategy="no")
        model = zoo.adapted("vit", FacTConfig())
        trainer = pyfact.AdapterTrainer(model, options, train_dataset=DATA, compute_loss_func=loss)
        return trainer, trainer.train(), zoo.run(model.eval())

    _, expected, expected_logits = trained(8)
    with_gpus(monkeypatch, 2)
    with pytest.warns(UserWarning, match="one of the 2 visible GPUs, with the 8 rows a step"):
        trainer, result, logits = trained(4)
    assert len(next(iter(trainer.get_train_dataloader()))["labels"]) == rows_at_once
    assert result.global_step == expected.global_step
    assert result.training_loss == pytest.approx(expected.training_loss, abs=1e-5)
    assert_near(logits, expected_logits, 1e-5)


def test_a_plain_model_is_refused(tmp_path):
    with pytest.raises(ValueError, match="has no adapter"):
        pyfact.AdapterTrainer(zoo.build("vit"), arguments(tmp_path))


@pytest.mark.slow
def test_importing_pyfact_does_not_import_transformers():
    code = "import sys, pyfact; sys.exit('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
