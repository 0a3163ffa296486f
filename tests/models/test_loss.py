"""A language model's head and loss as one op, against the same model with a hook on its head."""

import copy
import io
import pickle
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from accelerate.utils import convert_outputs_to_fp32

import pyfact
from pyfact.models.loss.pending import HeadCall
from tests import architectures, zoo
from tests.oracle import assert_near

VOCABULARY = 300
SMALL = zoo.SIZE | zoo.TEXT | {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "initializer_range": 0.3}
GROUPED = SMALL | {"num_key_value_heads": 1}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "decoder_start_token_id": 0}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED)),
    "gpt2, tied": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL)),
    "gemma2, capped": lambda: hf.Gemma2ForCausalLM(
        hf.Gemma2Config(**GROUPED, head_dim=16, final_logit_softcapping=2.0)
    ),
    "cohere, scaled": lambda: hf.CohereForCausalLM(hf.CohereConfig(**GROUPED, logit_scale=0.3)),
    "granite, divided": lambda: hf.GraniteForCausalLM(hf.GraniteConfig(**GROUPED, logits_scaling=3.0)),
    "phi, with a bias": lambda: hf.PhiForCausalLM(hf.PhiConfig(**GROUPED)),
    "bert, masked": lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL)),
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(d_model=32, d_kv=8, d_ff=40, num_layers=1, **TOKENS)),
}
IDS = torch.randint(3, VOCABULARY, (2, 7), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(torch.arange(7) < torch.tensor([[2], [4]]), -100)


def adapted(name="llama", **options):
    model = MODELS[name]().eval()
    if (bias := model.get_output_embeddings().bias) is not None:
        bias.data.normal_()
    pyfact.apply(model, pyfact.FacTConfig("lora", 4, **options))
    zoo.randomize(model)
    return model


@pytest.fixture
def reads(monkeypatch):
    """One entry for each time that whole logits are computed."""
    seen, output = [], HeadCall.output
    monkeypatch.setattr(HeadCall, "output", lambda self: (seen.append(self), output(self))[1])
    return seen


@contextmanager
def stock(model):
    with model.get_output_embeddings().register_forward_hook(lambda *_: None):
        yield


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def with_gradient(model, loss):
    return loss.detach(), torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, trained(model))])


def assert_as_stock(model, program, tolerance=1e-5):
    """`program` gives a loss, or tensors."""
    results = []
    for context in (nullcontext(), stock(model)):
        with context:
            result = program()
            results.append(with_gradient(model, result) if torch.is_tensor(result) else result)
    for found, expected in zip(*results, strict=True):
        assert found.dtype == expected.dtype
        assert_near(found, expected, tolerance)


def why_not(model, **inputs):
    return pyfact.explain(model, **{"input_ids": IDS, "labels": LABELS} | inputs).loss.reason


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_is_the_stock_one_and_no_logits_are_made(name, reads):
    model = adapted(name)
    assert_as_stock(model, lambda: model(IDS, labels=LABELS).loss)
    report = pyfact.explain(model, IDS, labels=LABELS)
    assert str(report).endswith("the head and the loss are fused on cpp")
    assert not reads
    assert pyfact.explain(model, IDS, **({"decoder_input_ids": IDS} if name == "t5" else {})).loss is None


TRAINED = [0, 1, *IDS[0, 3:5].tolist(), IDS[1, 6].item(), VOCABULARY - 1]


@pytest.mark.parametrize("name", MODELS)
def test_trained_tokens_join_the_fused_loss(name, reads):
    model = adapted(name, tokens=TRAINED)
    assert_as_stock(model, lambda: model(IDS, labels=LABELS).loss)
    assert pyfact.explain(model, IDS, labels=LABELS).loss.backend == "cpp"
    assert not reads
    assert_as_stock(model, lambda: (out := model(IDS, labels=LABELS)).logits.square().mean() + out.loss)


def test_trained_tokens_have_second_derivatives_and_logits_of_their_moment():
    model = adapted("phi, with a bias", tokens=TRAINED)
    model.set_attn_implementation("eager")

    def penalty():
        grads = torch.autograd.grad(model(IDS, labels=LABELS).loss, trained(model), create_graph=True)
        return sum(grad.square().sum() for grad in grads)

    assert_as_stock(model, penalty, 1e-4)
    expected, unread = model(IDS).logits, model(IDS, labels=LABELS).logits
    zoo.randomize(model, 2)
    assert torch.equal(unread, expected)


def test_a_head_that_mostly_trains_multiplies_for_itself():
    assert why_not(adapted(tokens=range(VOCABULARY))) == "half or more of the head's rows train"


@pytest.mark.parametrize(
    "inputs",
    [
        {"labels": LABELS, "num_items_in_batch": 31},
        {"labels": LABELS, "num_items_in_batch": torch.tensor(31), "return_dict": False},
        {"labels": LABELS, "shift_labels": IDS.flip(1)},
        {"labels": LABELS.clamp(min=5), "ignore_index": 5},
        {"labels": LABELS[:, -4:], "logits_to_keep": 4},
        {"labels": IDS[:, :3], "logits_to_keep": torch.tensor([5, 0, 2])},
    ],
    ids=lambda inputs: list(inputs)[-1],
)
def test_the_arguments_of_the_loss(inputs, reads):
    model = adapted()
    assert_as_stock(model, lambda: model(IDS, **inputs)[0])
    assert not reads


def test_no_label_gives_nan_with_a_gradient_of_zero_and_a_wrong_one_an_error():
    model = adapted()
    loss, gradient = with_gradient(model, model(IDS, labels=torch.full_like(IDS, -100)).loss)
    assert loss.isnan() and not gradient.any()
    with pytest.raises(IndexError, match="300 is out of bounds: a label must be from 0 to 299"):
        model(IDS, labels=torch.full_like(IDS, VOCABULARY))
    with pytest.raises(ValueError, match="batch_size"):
        model(IDS, labels=IDS[:, 1:])


@pytest.mark.parametrize("how", ["bf16", "fp16", "float64", "autocast"])
@pytest.mark.parametrize("name", ["gemma2, capped", "bert, masked"])
def test_other_precisions_behind_accelerates_cast(name, how, reads):
    model = adapted(name).to(
        {"bf16": torch.bfloat16, "fp16": torch.half, "float64": torch.double}.get(how, torch.float)
    )
    forward = convert_outputs_to_fp32(torch.autocast("cpu", enabled=how == "autocast")(model.__call__))
    assert_as_stock(model, lambda: forward(IDS, labels=LABELS).loss, 3e-2)
    assert not reads
    assert_as_stock(model, lambda: [forward(IDS, labels=LABELS).logits], 0)


def changed_in_place(out):
    view, copied = out.logits[:, 1:], out.logits.clone()
    out.logits[..., 5] = -3
    out.logits.mul_(2)
    return view.square().mean() + copied.transpose_(0, 1)[3].square().mean() + out.logits[1].sum()


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def read_without_gradients_first(out):
    with torch.no_grad():
        out.logits.argmax(-1)
    return out.logits.square().mean()


PROGRAMS = {
    "own loss": lambda out: F.cross_entropy(out.logits[:, :-1].reshape(-1, VOCABULARY), IDS[:, 1:].flatten()),
    "a view of a copy": lambda out: (out.logits[1:].contiguous() / 2)[:, 2:, :9].sin().sum(),
    "a Function": lambda out: Doubled.apply(out.logits).square().mean(),
    "in place": changed_in_place,
    "no_grad first": read_without_gradients_first,
}


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("name", ["llama", "gemma2, capped"])
def test_a_program_that_reads_the_logits_gets_them_with_their_gradient(name, program):
    model = adapted(name)
    assert_as_stock(model, lambda: PROGRAMS[program](model(IDS, labels=LABELS)), 0)
    assert_as_stock(model, lambda: PROGRAMS[program](out := model(IDS, labels=LABELS)) + out.loss)


def saved_and_loaded(out):
    file = io.BytesIO()
    torch.save(out.logits, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


COPIES = {
    "numpy": lambda out: torch.from_numpy(out.logits.cpu().numpy()),
    "tolist": lambda out: torch.tensor(out.logits.tolist()),
    "data": lambda out: out.logits.data,
    "dlpack": lambda out: torch.from_dlpack(out.logits),
    "deepcopy": lambda out: copy.deepcopy(out).logits,
    "pickle": lambda out: pickle.loads(pickle.dumps(out)).logits,
    "save": saved_and_loaded,
    "cat": lambda out: torch.cat([out.logits, out["logits"]]),
    "repr": lambda out: torch.tensor(list(f"{out.logits!r} {out.logits}".encode())),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_way_to_read_them_gives_the_same_bits(mode, reads):
    model = adapted("gemma2, capped")
    forward = mode()(lambda: model(IDS, labels=LABELS, use_cache=False))
    forward()
    assert not reads
    for read in COPIES.values():
        assert_as_stock(model, lambda read=read: [read(forward())], 0)
    with torch.inference_mode():
        inside = forward()
    out = model(IDS, labels=LABELS)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_near(out.logits[:, 1:], inside.logits[:, 1:], 1e-5)
    out.logits.square().sum().backward()


@pytest.mark.parametrize("how", ["retain_grad", "hook", "grad", "inputs"])
def test_the_gradient_of_the_loss_with_respect_to_the_logits(how):
    model = adapted("gemma2, capped")

    def program():
        out, seen = model(IDS, labels=LABELS), []
        if how == "grad":
            return torch.autograd.grad(out.loss, [out.logits, *trained(model)])
        if how == "inputs":
            out.loss.backward(inputs=[out.logits])
            return [out.logits.grad]
        if how == "hook":
            out.logits.register_hook(lambda grad: (seen.append(grad), 3 * grad)[1])
        else:
            out.logits.retain_grad()
        return *with_gradient(model, out.loss), seen[0] if seen else out.logits.grad

    assert_as_stock(model, program)


def test_logits_that_are_read_late_are_those_of_their_forward_pass_or_an_error():
    model = adapted()
    expected = model(IDS).logits
    out, stale = (model(IDS, labels=LABELS, output_hidden_states=True) for _ in range(2))
    out.loss.backward()
    torch.optim.SGD(trained(model), lr=1).step()
    out.hidden_states[-1].detach().zero_()
    assert_near(out.logits, expected, 1e-5)
    model.lm_head.weight.mul_(2)
    with pytest.raises(RuntimeError, match="the head's weight has been changed in place"):
        stale.logits.sum()


@pytest.mark.parametrize("name", ["llama", "gemma2, capped"])
def test_nothing_as_large_as_the_logits_is_saved(name, reads):
    model, sizes = adapted(name), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (sizes.append(t.shape), t.clone())[1], lambda t: t):
        model(IDS, labels=LABELS).loss.backward()
    assert not reads and not [shape for shape in sizes if shape[-1:] == (VOCABULARY,)]


def test_second_derivatives_checkpoints_and_torch_func():
    model = adapted("gemma2, capped")
    model.set_attn_implementation("eager")

    def penalty():
        grads = torch.autograd.grad(model(IDS, labels=LABELS).loss, trained(model), create_graph=True)
        return sum(grad.square().sum() for grad in grads)

    def loss(factors=None):
        return torch.func.functional_call(model, factors or {}, (IDS,), {"labels": LABELS, "use_cache": False}).loss

    factors = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert_as_stock(model, penalty, 1e-4)
    assert_as_stock(model, lambda: torch.utils.checkpoint.checkpoint(loss, use_reentrant=False))
    assert_as_stock(model, lambda: list(torch.func.grad(loss)(factors).values()), 0)


class Shifted(hf.LlamaForCausalLM):
    """As remote code has it."""

    def forward(self, input_ids, labels, change=lambda logits: logits, **options):
        logits = change(self.lm_head(self.model(input_ids).last_hidden_state))
        rows = logits[..., :-1, :].contiguous().view(-1, logits.shape[-1])
        return torch.nn.CrossEntropyLoss(**options)(rows, labels[..., 1:].flatten())


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ({}, None),
        ({"change": lambda logits: logits.flatten(0, 1)[:14].view(2, 7, -1) * -2, "reduction": "sum"}, None),
        ({"label_smoothing": 0.1}, "the loss has label_smoothing"),
        ({"weight": torch.rand(VOCABULARY)}, "the loss has weight"),
        ({"change": lambda logits: logits + 1}, "the model reads its logits, with add"),
        ({"change": lambda logits: logits.tanh().tanh()}, "the model reads its logits, with tanh"),
        ({"change": lambda logits: logits[..., :-1]}, "the model reads its logits, with clone"),
        ({"change": Doubled.apply}, None),  # `explain` runs without gradients
    ],
)
def test_a_loss_is_found_by_what_it_computes(inputs, reason):
    model = adapted()
    model.__class__ = Shifted
    labels = LABELS.clamp(max=VOCABULARY - 2)
    assert_as_stock(model, lambda: model(IDS, labels=labels, **inputs))
    assert why_not(model, labels=labels, **inputs) == reason


def test_the_stock_path_is_taken_with_a_reason():
    model = adapted("gpt2, tied")
    with stock(model):
        assert why_not(model) == "the head has a hook"
    with pyfact.disable_adapter(model):
        assert why_not(model) == "the adapter is disabled"
    assert why_not(adapted(fuse_blocks=False)) == "fuse_blocks is off"
    embedding = model.get_input_embeddings().weight.requires_grad_()
    assert why_not(model) == "the head trains"
    assert_as_stock(model, lambda: torch.autograd.grad(model(IDS, labels=LABELS).loss, embedding), 0)
    model.loss_function = lambda logits, *_, **__: logits.mean()
    assert why_not(model) == "the model has been given a loss_function"
    model = adapted()
    model.lm_head = torch.nn.Linear(32, VOCABULARY)
    assert why_not(model) == "the head has been replaced since the adapter went in"


def test_copies_fuse_for_themselves_and_removal_leaves_nothing():
    model = adapted()
    loss = model(IDS, labels=LABELS).loss
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert why_not(other) is None and torch.equal(other(IDS, labels=LABELS).loss, loss)
        other.lm_head.weight.zero_()
        assert not other(IDS, labels=LABELS).logits.any()
    for take_out in (pyfact.merge, pyfact.remove_adapter):
        plain = take_out(copy.deepcopy(model))
        assert "forward" not in vars(plain.lm_head) and not plain._forward_pre_hooks
    assert type(model(IDS).logits) is torch.Tensor


def test_logits_of_a_cuda_graph_follow_its_replays(monkeypatch):
    """A replay writes the head's input anew, and runs no Python."""
    model = adapted()
    with monkeypatch.context() as capture:
        capture.setattr("pyfact.models.loss.pending._is_capturing", lambda x: True)
        logits = model(IDS, labels=LABELS).logits.detach()
    first = logits.clone() + 0
    assert not logits.zero_().any()
    logits.pending.head.x.detach().mul_(2)
    assert torch.equal(logits, 2 * first)


def test_a_model_that_takes_the_loss_of_its_decoders_logits(reads):
    model = architectures.adapted("trocr", pyfact.FacTConfig(rank=4))
    inputs = architectures.inputs("trocr")
    assert_as_stock(model, lambda: model(**inputs, labels=inputs["decoder_input_ids"]).loss, 1e-4)
    assert pyfact.explain(model, **inputs, labels=inputs["decoder_input_ids"]).loss.backend == "cpp" and not reads
