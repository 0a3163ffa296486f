"""`make sweep`: which architectures of transformers pyfact adapts, and which PEFT does.

Each `AutoModel` type is built from its default config, with fewer layers and on the meta device. If a narrow copy of
it runs on a plain input, the adapted copy must also give the outputs and gradients that its merged weights do.
"""

import argparse
import contextlib
import copy
import json
import warnings
from collections.abc import Callable
from pathlib import Path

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

DEPTHS = ("num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers", "num_decoder_layers", "depth")
NARROW = {
    **dict.fromkeys(("hidden_size", "d_model", "embed_dim", "embedding_size"), 64),
    **dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"), 96),
    **dict.fromkeys(("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads", "num_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8),
    **{"num_key_value_heads": 2, "head_dim": 16, "moe_intermediate_size": 32, "num_experts_per_tok": 2},
    **{"rotary_dim": 8},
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
    output = model(**inputs)
    leaves = tree_leaves([getattr(output, "last_hidden_state", None), output])
    return next(t for t in leaves if isinstance(t, Tensor) and t.is_floating_point())


def runnable(kind: str) -> tuple[nn.Module, dict[str, Tensor]] | None:
    with contextlib.suppress(Exception), torch.no_grad():  # whatever a narrow copy or a plain input breaks
        if sum(p.numel() for p in build(kind, NARROW).parameters()) < MOST_PARAMETERS_TO_RUN:
            model = build(kind, NARROW, "cpu")
            inputs = plain_inputs(model)
            for parameter in model.parameters():  # a zero gate would hide all that lies behind it
                parameter += 0.05 * torch.randn_like(parameter) * (parameter.dim() < 2 or not parameter.any())
            return (model, inputs) if first_output(model, inputs).isfinite().all() else None
    return None


def check_results(model: nn.Module, inputs: dict[str, Tensor]) -> None:
    plain = first_output(model, inputs).detach()
    pyfact.apply(model, pyfact.FacTConfig(rank=2))
    for parameter in model.pyfact.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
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


def sweep_one(kind: str) -> Outcome | None:
    torch.manual_seed(0)
    try:
        ours = build(kind, {})
    except Exception:  # it needs another package, or has no whole default config
        return None
    theirs, linears = copy.deepcopy(ours), sum(map(is_linear, ours.modules()))
    outcome: Outcome = {
        "linears": linears,
        "peft": failure_of(lambda: peft.inject_adapter_in_model(peft.LoraConfig(target_modules="all-linear"), theirs)),
        "pyfact": failure_of(lambda: pyfact.apply(ours, pyfact.FacTConfig())),
    }
    if outcome["pyfact"] is None:
        outcome["adapted"] = len(ours.pyfact.bindings)
        if reasons := failed_probes(ours):
            outcome["unfused"] = sorted(reasons)
        if case := runnable(kind):
            outcome["run"] = failure_of(lambda: check_results(*case))
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(MODEL_MAPPING_NAMES), help="model types; all by default")
    parser.add_argument("--out", type=Path, default=RESULTS / "architectures.json")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    versions, file = describe()["versions"], arguments.out
    earlier = json.loads(file.read_bytes()) if file.exists() else {}
    outcomes = earlier["outcomes"] if earlier.get("versions") == versions else {}
    for kind in arguments.kinds:
        outcomes[kind] = sweep_one(kind)
        print(kind, outcomes[kind], flush=True)
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(outcome)}" for name, outcome in sorted(outcomes.items()))
        file.write_text(f'{{"versions": {json.dumps(versions)}, "outcomes": {{\n{lines}\n}}}}\n')


if __name__ == "__main__":
    main()
