"""Tiny mixtures of experts, one for each way in which transformers stores them, and their updates built by hand."""

import copy

import torch
import transformers as hf

import pyfact
from tests import oracle, zoo
from tests.architectures import GROUPED

EXPERTS = 4
_ROUTED = GROUPED | {"num_experts_per_tok": 2, "head_dim": 8}
_NAMED = _ROUTED | {"num_experts": EXPERTS, "moe_intermediate_size": 48}
_LOCAL = _ROUTED | {"num_local_experts": EXPERTS, "intermediate_size": 48}
BUILDERS = {
    "qwen3_moe": lambda: hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**_NAMED)),
    "qwen2_moe": lambda: hf.Qwen2MoeForCausalLM(hf.Qwen2MoeConfig(**_NAMED, shared_expert_intermediate_size=24)),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**_LOCAL)),
    "gpt_oss": lambda: hf.GptOssForCausalLM(hf.GptOssConfig(**_LOCAL)),  # transposed, alternating rows, biases
    "llama4": lambda: hf.Llama4ForCausalLM(hf.Llama4TextConfig(**_LOCAL, intermediate_size_mlp=48)),  # its own bmm
}
TRANSPOSED = ("gpt_oss", "llama4")
IDS = torch.randint(3, 50, (3, 6), generator=torch.Generator().manual_seed(0))


def build(name, implementation=None):
    torch.manual_seed(0)
    model = zoo.redraw(BUILDERS[name]())
    if implementation:
        model.set_experts_implementation(implementation)
    return model


def adapted(name, config, implementation=None, seed=1):
    model = build(name, implementation)
    torch.manual_seed(seed)
    return zoo.randomize(pyfact.apply(model, config), seed)


def run(model, ids=IDS):
    return model(input_ids=ids).logits


def _updated(weight, factors, scale):
    if "a" not in factors:
        return oracle.dense_weight(weight, **factors, scale=scale)
    merged = weight + scale * factors["b"] @ factors["a"]
    return merged * (factors["magnitude"] / merged.detach().norm(dim=1))[:, None] if "magnitude" in factors else merged


def by_hand(name, model):
    """The logits of the plain model on dense weights in float64, and the factors that those were built from."""
    plain = copy.deepcopy(build(name, None if name == "llama4" else "eager")).double().requires_grad_(False)
    leaves = {key: p.detach().double().requires_grad_() for key, p in model.named_parameters() if p.requires_grad}
    scale = model.pyfact.config.scale
    weights = {}

    def factors_at(key):
        return {n.rpartition(".")[2]: p for n, p in leaves.items() if n.rpartition(".")[0] == f"pyfact.{key}"}

    for place in model.pyfact.placements:
        path = f"{place.path}.{place.parameter or 'weight'}"
        stored = weights.setdefault(path, plain.get_parameter(path).clone())
        shared, own, rows = factors_at(place.shared), factors_at(place.key), slice(*place.rows)
        if stored.dim() == 2:
            stored[rows] = _updated(stored[rows].detach().clone(), shared | own, scale)
            continue
        for expert in range(EXPERTS):
            matrix = stored[expert].T if name in TRANSPOSED else stored[expert]
            factors = shared | {key: factor[expert] for key, factor in own.items()}
            matrix[rows] = _updated(matrix[rows].detach().clone(), factors, scale)
    return torch.func.functional_call(plain, weights, kwargs={"input_ids": IDS}).logits, leaves
