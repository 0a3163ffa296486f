"""`make sweep`: which architectures of transformers pyfact adapts, and which PEFT does.

Each `AutoModel` type is built from its default config, with fewer layers and on the meta device. If a narrow copy of
it runs on a plain input, the adapted copy must also give the outputs and gradients that its merged weights do.
UniAdapter must be refused by `apply`, or start as the stock model and train. Reentrant checkpointing must change the
gradients of neither. Where the stock model fails that too, with all its weights training, the outcome is STOCK.
"""

import argparse
import contextlib
import copy
import gc
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import peft
import torch
import transformers as hf
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import pyfact
from pyfact.models.blocks.fused import FusedBlock
from pyfact.nn.frozen import is_linear

from .machine import RESULTS, describe
from .report.architectures import LEFT_OUT, REFUSED, STOCK

DEPTHS = ("num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers", "num_decoder_layers", "depth")
NARROW = {
    **dict.fromkeys(("hidden_size", "d_model", "embed_dim", "embedding_size"), 64),
    **dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"), 96),
    **dict.fromkeys(("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads", "num_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8),
    **{"num_key_value_heads": 2, "head_dim": 16, "moe_intermediate_size": 32, "num_experts_per_tok": 2},
    **{"rotary_dim": 8},
    # Large pictures and long scans would take most of the sweep's time.
    **{"image_size": 224, "chunk_size": 8, "mamba_chunk_size": 8, "mamba_d_state": 16},
}
MOST_PARAMETERS_TO_RUN = 40e6
Outcome = dict[str, object]


def shrunk(config: hf.PreTrainedConfig, sizes: dict[str, int]) -> hf.PreTrainedConfig:
    for name, size in sizes.items():
        own = config.attribute_map.get(name, name)
        if type(vars(config).get(own)) is int and vars(config)[own] > size:
            setattr(config, own, size)
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), hf.PreTrainedConfig):
            shrunk(inner, sizes)
    return config


def build(kind: str, sizes: dict[str, int], device: str = "meta") -> nn.Module:
    config = shrunk(hf.AutoConfig.for_model(kind), dict.fromkeys(DEPTHS, 4) | sizes)
    with torch.device(device):
        return hf.AutoModel.from_config(config, dtype=torch.float32).eval()


def plain_inputs(model: nn.Module) -> dict[str, Tensor]:
    config, ids = model.config, torch.randint(4, 20, (2, 8))
    size = getattr(getattr(config, "vision_config", config), "image_size", 64)
    size = [size] * 2 if isinstance(size, int) else size
    shapes = {"pixel_values": (1, 3, *size), "input_values": (1, 4000)}
    name = model.main_input_name
    inputs = {name: ids if name == "input_ids" else torch.randn(shapes[name])}
    if hasattr(model, "get_text_features") and hasattr(config, "vision_config"):
        inputs = {"input_ids": ids, "pixel_values": torch.randn(shapes["pixel_values"])}
    return inputs | ({"decoder_input_ids": ids} if config.is_encoder_decoder and name == "input_ids" else {})


def first_output(model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
    torch.manual_seed(0)
    np.random.seed(0)  # speech models mask their input with it
    output = model(**inputs)
    leaves = tree_leaves([getattr(output, "last_hidden_state", None), output])
    return next(t for t in leaves if isinstance(t, Tensor) and t.is_floating_point())


class Case(NamedTuple):
    """A narrow model that runs. Each check adapts a copy of it."""

    model: hf.PreTrainedModel
    inputs: dict[str, Tensor]
    output: Tensor


def runnable(kind: str, sizes: dict[str, int]) -> Case | None:
    with contextlib.suppress(Exception), torch.no_grad():  # whatever a narrow copy or a plain input breaks
        if sum(p.numel() for p in build(kind, sizes).parameters()) < MOST_PARAMETERS_TO_RUN:
            model = build(kind, sizes, "cpu")
            inputs = plain_inputs(model)
            for parameter in model.parameters():  # a zero gate would hide all that lies behind it
                if parameter.dim() < 2 or not parameter.any():
                    parameter += 0.05 * torch.randn_like(parameter)
            output = first_output(model, inputs)
            return Case(model, inputs, output) if output.isfinite().all() else None
    return None


def nudged(model: nn.Module) -> nn.Module:
    for parameter in model.pyfact.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def check_fact(model: nn.Module, case: Case) -> None:
    inputs, plain = case.inputs, case.output
    first = next(p for p in model.parameters() if p.dim() > 1 and not p.requires_grad)

    def results() -> tuple[Tensor, Tensor]:
        first.requires_grad_()
        output = first_output(model, inputs)
        return output, torch.autograd.grad(output, first, torch.randn(output.shape), materialize_grads=True)[0]

    output, grad = results()
    pyfact.merge(model)
    merged, merged_grad = results()
    change = merged - plain if merged.shape == plain.shape else merged  # speech may get another length
    if not (error := (output - merged).norm() / change.norm()) < 0.02:
        raise AssertionError(f"its output is off by {error:.1e} of the update")
    if not (grad - merged_grad).norm() <= 0.01 * merged_grad.norm():
        raise AssertionError("its gradient is not that of the merged model")


def check_uniadapter(model: nn.Module, case: Case) -> None:
    rounding = (first_output(model, case.inputs) - case.output).norm()
    if not rounding <= 1e-3 * case.output.norm():
        raise AssertionError("it does not start as the stock model")
    output = first_output(nudged(model), case.inputs)
    if output.shape == case.output.shape and not (output - case.output).norm() > rounding:
        # SAM starts with weights of 1e-10, behind which only a gradient shows the adapter.
        grads = torch.autograd.grad(output, list(model.pyfact.parameters()), output.cos(), materialize_grads=True)
        if not any(grad.any() for grad in grads):
            raise AssertionError("its adapter has no effect")


def reaches_an_adapted_block(model: nn.Module, inputs: dict[str, Tensor]) -> bool:
    called = []
    for block in model.pyfact.adapted_blocks:
        block.register_forward_pre_hook(lambda block, _: called.append(block))
    failure = failure_of(lambda: first_output(model, inputs))
    return bool(called or failure)


def check_reentrant(model: hf.PreTrainedModel, inputs: dict[str, Tensor]) -> None:
    trained = {name: parameter for name, parameter in model.train().named_parameters() if parameter.requires_grad}

    def gradients() -> dict[str, Tensor]:
        model.zero_grad()
        output = first_output(model, inputs)
        output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(0)))
        return {name: parameter.grad for name, parameter in trained.items() if parameter.grad is not None}

    model.config.get_text_config().use_cache = False  # as Trainer sets it
    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    found = gradients()
    if lost := [name for name in expected if name not in found and expected[name].any()]:
        raise AssertionError(f"{len(lost)} of {len(expected)} tensors get no gradient")
    error = sum((found.get(name, 0) - grad).square().sum() for name, grad in expected.items())
    if not error <= 1e-6 * sum(grad.square().sum() for grad in expected.values()):
        raise AssertionError("its gradients change")


def run_checks(case: Case) -> Outcome:
    def reentrant(model: hf.PreTrainedModel) -> str | None:
        failure = failure_of(lambda: check_reentrant(model, case.inputs))
        return (
            STOCK
            if failure and failure_of(lambda: check_reentrant(copy.deepcopy(case.model), case.inputs))
            else failure
        )

    def with_fact() -> hf.PreTrainedModel:
        return nudged(pyfact.apply(copy.deepcopy(case.model), pyfact.FacTConfig(rank=2, scale=1.0)))

    outcome: Outcome = {"run": failure_of(lambda: check_fact(with_fact(), case))}
    checkpoints = case.model.supports_gradient_checkpointing
    if checkpoints:
        outcome["reentrant"] = reentrant(with_fact())
    try:
        model = pyfact.apply(copy.deepcopy(case.model), pyfact.UniAdapterConfig(4))
    except ValueError:
        return outcome | {"uniadapter": REFUSED}
    outcome["uniadapter"] = failure_of(lambda: check_uniadapter(model, case))
    if outcome["uniadapter"] and not reaches_an_adapted_block(model, case.inputs):
        return outcome | {"uniadapter": LEFT_OUT}
    if checkpoints:
        outcome["uniadapter_reentrant"] = reentrant(model)
    return outcome


def failed_probes(model: nn.Module) -> set[str]:
    """Why blocks that have a layout would not run fused."""
    owners = [getattr(vars(module).get("forward"), "__self__", None) for module in model.modules()]
    return {own.description for own in owners if isinstance(own, FusedBlock) and isinstance(own.description, str)}


def failure_of(action: Callable[[], object]) -> str | None:
    try:
        action()
    except Exception as error:
        return f"{type(error).__name__}: {error}"[:200]
    return None


def with_peft(model: nn.Module) -> None:
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules="all-linear"), model)


def sweep_one(kind: str, earlier: Outcome | None) -> Outcome | None:
    """PEFT's answer is taken from an `earlier` outcome, which the same versions gave."""
    torch.manual_seed(0)
    try:
        ours = build(kind, {})
    except Exception:  # it needs another package, or has no whole default config
        return None
    outcome: Outcome = {
        "linears": sum(map(is_linear, ours.modules())),
        "peft": earlier["peft"] if earlier else failure_of(lambda: with_peft(copy.deepcopy(ours))),
        "pyfact": failure_of(lambda: pyfact.apply(ours, pyfact.FacTConfig())),
    }
    if outcome["pyfact"] is None:
        outcome["adapted"] = len(ours.pyfact.bindings)
        if reasons := failed_probes(ours):
            outcome["unfused"] = sorted(reasons)
        case = runnable(kind, NARROW)
        if case is None and hasattr(ours.config, "depths"):  # each stage's heads must divide its width
            case = runnable(kind, {})
        if case:
            outcome |= run_checks(case)
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(MODEL_MAPPING_NAMES), help="model types; all by default")
    parser.add_argument("--out", type=Path, default=RESULTS / "architectures.json")
    parser.add_argument("--start", help="the model type at which an interrupted sweep goes on")
    arguments = parser.parse_args()
    gc.freeze()  # or each collection walks all of torch and transformers
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    versions, file = describe()["versions"], arguments.out
    earlier = json.loads(file.read_bytes()) if file.exists() else {}
    outcomes = earlier["outcomes"] if earlier.get("versions") == versions else {}
    start = arguments.kinds.index(arguments.start) if arguments.start else 0
    for kind in arguments.kinds[start:]:
        outcomes[kind] = sweep_one(kind, outcomes.get(kind))
        print(kind, outcomes[kind], flush=True)
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(outcome)}" for name, outcome in sorted(outcomes.items()))
        draft = file.with_suffix(".part")
        draft.write_text(f'{{"versions": {json.dumps(versions)}, "outcomes": {{\n{lines}\n}}}}\n')
        draft.replace(file)


if __name__ == "__main__":
    main()
