"""What the authors' code computes from a checkpoint, on stock transformers models and without pyfact.

`python -m tests.checkpoints.authors_formulas` writes tests/fixtures/authors from these formulas, in float64.
"""

import math
from collections import Counter

import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import save_file

from tests import zoo
from tests.oracle import ROOT

FIXTURES = ROOT / "tests" / "fixtures" / "authors"
FACT_SCALES = {"fact_tt": 1.0, "fact_tk": 0.1}
LABELS = torch.tensor([3, 7])
FACT_GRADIENTS = ("FacTu.weight", "FacTv.weight", "head.weight", "head.bias")


def sine_pixels(*shape):
    return torch.sin(0.37 * torch.arange(math.prod(shape), dtype=torch.float64) + 0.5).float().view(shape)


def _middle(state, layer, role):
    """The matrix between V and U: square, or four times as tall for fc1 and as wide for fc2."""
    name = {"o": "attn.proj", "up": "mlp.fc1", "down": "mlp.fc2"}.get(role, f"attn.{role}")
    if "FacTc" not in state:
        return state[f"blocks.{layer}.{name}_FacTs.weight"]
    slices = [state["FacTc"] @ state["FacTp"][:, 12 * layer + j] for j in range(12)]
    if role in tuple("qkvo"):
        return slices["qkvo".index(role)].T
    columns = [slices[(4 if role == "up" else 8) + t % 4][:, t // 4] for t in range(4 * len(slices[0]))]
    return torch.stack(columns, 0 if role == "up" else 1)


def fact(model, state, scale, pixels):
    """The logits, and the gradients of their cross-entropy on LABELS."""
    state = {key: tensor.to(model.dtype).requires_grad_() for key, tensor in state.items()}
    u, v, layers = state["FacTu.weight"], state["FacTv.weight"], Counter()
    weights = {f"classifier.{part}": state[f"head.{part}"] for part in ("weight", "bias")}
    for name, weight in model.named_parameters():
        for role in next((roles for ending, roles in zoo.ROLE_BY_NAME if name.endswith(ending)), ()):
            axis = int(role == "down")
            update = torch.cat([v @ part @ u for part in _middle(state, layers[role], role).split(len(u), axis)], axis)
            weights[name] = weight.detach() + scale * update
            layers[role] += 1
    logits = torch.func.functional_call(model, weights, pixels.to(model.dtype)).logits
    F.cross_entropy(logits, LABELS).backward()
    return {"logits": logits.detach()} | {f"grad.{key}": state[key].grad for key in FACT_GRADIENTS}


def hook_uniadapter(model, state):
    """Returns the hooks' handles."""
    state, hooks = {key: tensor.to(model.dtype) for key, tensor in state.items()}, []

    def linear(name, x):
        return F.linear(x, state[f"{name}.weight"], state[f"{name}.bias"])

    def norm(name, x):
        return F.layer_norm(x, x.shape[-1:], state[f"{name}.weight"], state[f"{name}.bias"], 1e-5)

    def branch(depth, x, *ups):
        adapter = f"adapters.{depth}"
        hidden = linear(f"{adapter}.down_proj", norm(f"{adapter}.adapter_layer_norm_before", x)).relu()
        total = sum(linear(f"{adapter}.{up}", hidden) for up in ups)
        return 0.1 * (norm(f"{adapter}.adapter_layer_norm_cross_modal", total) if len(ups) > 1 else total)

    def add_branch(layer, source, reads_input, depth, *ups):
        seen = []

        def add(_, args, output):
            if not seen:
                return output
            extra = branch(depth, seen.pop(), *ups)
            return (output[0] + extra, *output[1:]) if isinstance(output, tuple) else output + extra

        hooks.append(source.register_forward_hook(lambda _, args, out: seen.append((args if reads_input else out)[0])))
        hooks.append(layer.register_forward_hook(add))

    def add_to_projection(projection, name):
        def add(_, args, output):
            return output + state[f"{name}.scale"] * linear(f"{name}.up_proj", linear(f"{name}.down_proj", args[0]))

        if f"{name}.scale" in state:
            hooks.append(projection.register_forward_hook(add))

    for depth, layer in enumerate(model.vision_model.encoder.layers):
        add_branch(layer, layer.layer_norm2, True, depth, "visual_up_proj")
    for path in ("text_encoder.encoder", "text_decoder.bert.encoder"):
        for depth, layer in enumerate(model.get_submodule(path).layer):
            add_branch(layer, layer.attention, False, depth, "up_proj")
            add_branch(layer, layer.crossattention, False, depth, "multi_up_proj", "up_proj")
            for name in ("key", "value"):
                add_to_projection(getattr(layer.crossattention.self, name), f"{path}.video_{name}_adapter")
    return hooks


@torch.no_grad()
def blip_states(model, pixels, ids, decoder_ids, suffix=""):
    """Of any BLIP for questions, hooked or adapted."""
    image = model.vision_model(pixels.to(model.dtype))[0]
    states = model.text_encoder(ids, encoder_hidden_states=image)[0]
    decoded = model.text_decoder.bert(decoder_ids, encoder_hidden_states=states, is_decoder=True)[0]
    crossed = {f"multimodal{suffix}": states, f"decoder{suffix}": decoded}
    return {"vision": image[:, :4], "text": model.text_encoder(ids)[0]} | crossed


def uniadapter(model, state, *inputs):
    hooks = hook_uniadapter(model, state)
    results = blip_states(model, *inputs)
    for hook in hooks:
        hook.remove()
    return results


def _draw(shapes):
    return {key: 0.4 * torch.randn(shape) for key, shape in shapes.items()}


def _layer(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _write_fact(sizes, width, rank=3):
    config = hf.ViTConfig(**sizes, **zoo.IMAGE, num_labels=10)
    zoo.redraw(hf.ViTForImageClassification(config)).save_pretrained(FIXTURES / "vit")
    model = hf.ViTForImageClassification.from_pretrained(FIXTURES / "vit").double()
    shared = {"FacTu.weight": (rank, width), "FacTv.weight": (width, rank)} | _layer("head", 10, width)
    middles = {f"attn.{name}": (rank, rank) for name in ("q", "k", "v", "proj")}
    middles |= {"mlp.fc1": (4 * rank, rank), "mlp.fc2": (rank, 4 * rank)}
    own = {
        "fact_tt": {f"blocks.{i}.{name}_FacTs.weight": shape for i in range(2) for name, shape in middles.items()},
        "fact_tk": {"FacTc": (rank, rank, rank), "FacTp": (rank, 24)},
    }
    for name, scale in FACT_SCALES.items():
        state = _draw(shared | own[name])
        torch.save(state, FIXTURES / f"{name}.pt")
        save_file(fact(model, state, scale, sine_pixels(2, 3, 16, 16)), FIXTURES / f"{name}_expected.safetensors")


def _write_uniadapter(sizes, width, bottleneck=4, kv_rank=2):
    config = hf.BlipConfig(text_config=sizes | zoo.TEXT | {"sep_token_id": 2}, vision_config=sizes | zoo.IMAGE)
    zoo.redraw(hf.BlipForQuestionAnswering(config)).save_pretrained(FIXTURES / "blip")
    model = hf.BlipForQuestionAnswering.from_pretrained(FIXTURES / "blip").double()
    parts = {"adapter_layer_norm_before": (width,), "adapter_layer_norm_cross_modal": (width,)}
    parts |= {"down_proj": (bottleneck, width)} | {
        f"{m}up_proj": (width, bottleneck) for m in ("", "visual_", "multi_")
    }
    shapes, kv_shapes = {}, {}
    for prefix in ("adapters.0", "adapters.1", "adapters_dec.0", "adapters_dec.1"):  # the last two are never used
        for name, shape in parts.items():
            shapes |= _layer(f"{prefix}.{name}", *shape)
    for path in ("text_encoder", "text_decoder.bert"):
        for name in (f"{path}.encoder.video_{role}_adapter" for role in ("key", "value")):
            kv_shapes |= _layer(f"{name}.down_proj", kv_rank, width) | _layer(f"{name}.up_proj", width, kv_rank)
            kv_shapes[f"{name}.scale"] = (1,)
    state, kv = _draw(shapes), _draw(kv_shapes)
    torch.save({"model": state, "epoch": 0}, FIXTURES / "uniadapter.pt")
    torch.save({"model": kv, "epoch": 0}, FIXTURES / "uniadapter_kv.pt")
    ids = {"input_ids": torch.randint(3, 50, (1, 6)), "decoder_input_ids": torch.randint(3, 50, (1, 3))}
    inputs = sine_pixels(1, 3, 16, 16), *ids.values()
    expected = uniadapter(model, state, *inputs) | uniadapter(model, state | kv, *inputs, "_kv")
    save_file(ids | {k: v.contiguous() for k, v in expected.items()}, FIXTURES / "uniadapter_expected.safetensors")


if __name__ == "__main__":
    torch.manual_seed(0)
    for write in (_write_fact, _write_uniadapter):
        write(zoo.SIZE | {"hidden_size": 8, "intermediate_size": 32}, width=8)
