"""The fused head and loss where other code walks the model's output, or compiles it."""

import os

import pytest
import torch
import torch.distributed as dist
import transformers as hf

import pyfact
from tests.models.test_loss import IDS, LABELS, adapted, assert_as_stock, reads, stock, trained, with_gradient
from tests.oracle import assert_near

__all__ = ["reads"]


@pytest.fixture
def one_process(monkeypatch):
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"static_graph": True}], ids=str)
def test_ddp_does_not_read_the_logits_and_passes_their_gradient(options, one_process, reads):
    model = adapted("gemma2, capped")
    parts = [lambda out: out.loss, lambda out: out.loss + out.logits.square().mean()]
    with stock(model):
        expected = [with_gradient(model, part(model(IDS, labels=LABELS)))[1] for part in parts]
    wrapped = torch.nn.parallel.DistributedDataParallel(model, **options)
    for part, gradient in zip(parts, expected, strict=True):
        assert not reads
        model.zero_grad()
        part(wrapped(IDS, labels=LABELS, use_cache=False)).backward()
        assert_near(torch.cat([parameter.grad.flatten() for parameter in trained(model)]), gradient, 1e-5)


@pytest.mark.slow
def test_a_sharded_head_multiplies_for_itself(one_process):
    from torch.distributed.fsdp import fully_shard

    model = adapted()
    expected = model(IDS).logits
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)))
    out = model(IDS, labels=LABELS)
    out.loss.backward()
    assert_near(out.logits, expected, 1e-5)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.slow_if(bf16=[False])
def test_a_trainer_makes_logits_only_for_predictions(bf16, tmp_path, reads):
    rows = [{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS, strict=True)] * 3
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 4}
    options |= {"max_steps": 2, "save_strategy": "no", "report_to": "none", "disable_tqdm": True, "optim": "sgd"}
    results = []
    for is_stock in (False, True):
        torch.manual_seed(0)
        model = adapted()
        if is_stock:
            model.lm_head.register_forward_hook(lambda *_: None)
        arguments = hf.TrainingArguments(tmp_path, use_cpu=True, bf16=bf16, learning_rate=0.1, **options)
        trainer = pyfact.AdapterTrainer(model, arguments, train_dataset=rows)
        losses = torch.tensor([trainer.train().training_loss, trainer.evaluate(rows)["eval_loss"]])
        assert not reads
        results.append([losses, *(torch.from_numpy(trainer.predict(rows[:n]).predictions) for n in (2, 6))])
        reads.clear()
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected, 3e-2 if bf16 else 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_code_around_the_model_or_after_it(compiler, fullgraph):
    torch.compiler.reset()
    model = adapted()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=fullgraph)
    expected = with_gradient(model, model(IDS, labels=LABELS).loss)
    for found, wanted in zip(with_gradient(model, compiled(IDS, labels=LABELS).loss), expected, strict=True):
        assert_near(found, wanted, 1e-5)
    own_loss = torch.compile(lambda logits: logits.float().logsumexp(-1).mean(), backend=compiler, fullgraph=fullgraph)
    assert_as_stock(model, lambda: own_loss(model(IDS, labels=LABELS).logits))
