"""The pairs of a PEFT folder, each for the weight that it updates in this model."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import checks
from ..compat.modules import Convolution, parameter_table
from ..compat.transformers import OldNames
from ..models.discovery.family import module_at
from ..models.state.tensors import tied_among
from ..nn.frozen import is_conv1d, is_linear, shape_of, stored_weight, weight_of
from ..nn.overlays import is_look_up, matrices_in
from ..weights import bits_of
from .peft_options import STARTS_FROM_WEIGHTS, PeftOptions

TENSOR = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
_WRAPPED = ".base_layer"  # one for each wrapper around a module


class Pair(NamedTuple):
    """Some rows of a weight gain b a. For a stack, the experts are in front of all three tensors."""

    path: str
    parameter: str | None  # None for a linear
    a: Tensor
    b: Tensor  # with its scale
    magnitude: Tensor | None
    first_row: int = 0


def is_read_transposed(module: nn.Module, shape: Sequence[int]) -> bool:
    """Whether PEFT takes a parameter's outputs for its inputs. It goes by a flag that not every module has."""
    return matrices_in(module, shape).is_transposed != (len(shape) == 3 and getattr(module, "is_transposed", False))


def _first_pair(start: str, weight: Tensor, rank: int, scale: float) -> tuple[Tensor, Tensor]:
    """(a, b), whose product that start took out of the weight."""
    if start == "olora":
        q, r = torch.linalg.qr(weight)
        return r[:rank], scale * q[:, :rank]
    u, s, vh = torch.linalg.svd(weight, full_matrices=False)
    roots = s[:rank].sqrt()
    return roots[:, None] * vh[:rank], u[:, :rank] * roots


class PairReader:
    def __init__(self, model: nn.Module, names: OldNames, options: PeftOptions, tensors: Mapping[str, Tensor]) -> None:
        self.model = model
        self.names = names
        self.options = options
        self.targets: dict[str, dict[str, Tensor]] = {}  # by the folder's name for each
        for key, tensor in tensors.items():
            if match := TENSOR.fullmatch(key):
                self.targets.setdefault(match[1], {})[match[2]] = tensor

    def _unscaled(self, target: str, setting: str, experts: int = 1) -> tuple[Tensor, Tensor, Tensor | None]:
        """A, B and the magnitude. `setting` is the path that the config's patterns match."""
        own = self.targets[target]
        needed = ("A", "B", "magnitude_vector") if self.options.is_on("use_dora") else ("A", "B")
        if odd := sorted(own.keys() ^ set(needed)):
            raise ValueError(f"it {'is missing' if odd[0] in needed else 'has no use for'} {target}.lora_{odd[0]}")
        a, b = own["A"], own["B"]
        rank = self.options.rank(setting)
        if min(a.dim(), b.dim()) < 2 or not len(a) == b[0].numel() == rank * experts:
            raise ValueError(
                f"its r for {target} is {rank}, and lora_A and lora_B have shapes {list(a.shape)} and {list(b.shape)}"
            )
        magnitude = own.get("magnitude_vector")
        return a.flatten(1), b.flatten(1), None if magnitude is None else magnitude.flatten()

    def _tensors(self, target: str, setting: str) -> tuple[Tensor, Tensor, Tensor | None]:
        a, b, magnitude = self._unscaled(target, setting)
        return a, b.double() * self.options.scale(setting), magnitude

    def _on_linear(self, target: str, path: str, setting: str) -> Pair:
        a, b, magnitude = self._tensors(target, setting)
        if f"{_WRAPPED}." in target and self.options.doubles_attention_output:
            b = 2 * b
        start = self.options.start
        if start not in STARTS_FROM_WEIGHTS:
            return Pair(path, None, a, b, magnitude)
        layer = self.model.get_submodule(path)
        stored = stored_weight(layer)
        if bits_of(stored) or stored.is_meta or tied_among(self.model, [path]):
            raise ValueError(
                f"its init_lora_weights is {start!r}, which is found again from the weight of {path}, and that is "
                "quantised, offloaded or tied: load the adapter into the plain model, and save it from there"
            )
        if (len(b), a.shape[1]) != shape_of(layer):
            raise ValueError(f"its pair for {path} does not fit this model's {list(shape_of(layer))}")
        checks.check_count(f"with {start!r}, r", len(a), checks.MAX_LORA_RANK // 2)
        first_a, first_b = _first_pair(start, weight_of(layer).detach().float(), len(a), self.options.scale(setting))
        return Pair(path, None, torch.cat([a, first_a.cpu()]), torch.cat([b, -first_b.cpu()], 1), magnitude)

    def _on_parameter(self, target: str, path: str, parameter: str, setting: str) -> Pair:
        module = self.model.get_submodule(path)
        shape = module.get_parameter(parameter).shape
        if len(shape) not in (2, 3) or isinstance(module, Convolution | nn.Embedding) or is_linear(module):
            raise ValueError(f"its target_parameters hold {path}.{parameter}, a kind that pyfact does not adapt")
        if len(shape) == 2:
            return Pair(path, parameter, *self._tensors(target, setting))
        a, b, magnitude = self._unscaled(target, setting, shape[0])
        a = a.unflatten(0, (shape[0], -1))
        b = b.unflatten(1, (-1, shape[0])).permute(2, 0, 1)
        if is_read_transposed(module, shape):
            a, b = b.mT, a.mT
        return Pair(path, parameter, a, b.double() * self.options.scale(setting), magnitude)

    def _parameter_of(self, target: str, named: str, module: nn.Module) -> str | None:
        """PEFT wraps a module once for each parameter that it targets, and the last wrapper is the outermost."""
        endings = tuple(f".{name}" for name in self.options.names("target_parameters"))
        own = [name for name, tensor in parameter_table(module).items() if tensor is not None]
        targeted = [name for name in own if f".{named}.{name}".endswith(endings)]
        depth = target.count(_WRAPPED)
        return targeted[-1 - depth] if depth < len(targeted) else None

    def _on_module(self, target: str, path: str) -> Pair:
        module = self.model.get_submodule(path)
        named = target.replace(_WRAPPED, "")
        parameter = self._parameter_of(target, named, module)
        setting = f"{named}.{parameter}" if parameter else target.partition(_WRAPPED)[0]
        if is_linear(module) and (parameter is None or (parameter == "weight" and not is_conv1d(module))):
            return self._on_linear(target, path, setting)
        if parameter is not None:
            return self._on_parameter(target, path, parameter, setting)
        weight = parameter_table(module).get("weight")
        if isinstance(module, nn.Embedding):  # PEFT adds the pair to what a subclass gives, and knows of its scale only
            is_known = is_look_up(module)
        elif isinstance(module, Convolution):
            is_known = type(module) in (nn.Conv1d, nn.Conv2d, nn.Conv3d) and module.groups == 1
        else:  # a router, which was a linear in transformers 4
            is_known = weight is not None and weight.dim() == 2
        if not is_known:
            raise ValueError(
                f"its target_modules hold {path}, and pyfact has no pair for such a {type(module).__name__}"
            )
        return Pair(path, "weight", *self._tensors(target, setting))

    def _stacked(self, stack: str, part: int, by_expert: Mapping[int, str]) -> Pair:
        """In transformers 4, each expert's gate, up and down were linears."""
        path, _, parameter = stack.rpartition(".")
        experts = len(self.model.get_parameter(stack))
        if sorted(by_expert) != list(range(experts)):
            raise ValueError(f"it adapts {len(by_expert)} experts of {stack}, which has {experts}")
        pairs = [self._tensors(by_expert[expert], by_expert[expert]) for expert in range(experts)]
        if len({(a.shape[1], len(b)) for a, b, _ in pairs}) > 1:
            raise ValueError(f"its pairs for the experts of {stack} differ in their widths")
        rank = max(len(a) for a, _, _ in pairs)
        a = torch.stack([F.pad(a, (0, 0, 0, rank - len(a))) for a, _, _ in pairs])
        b = torch.stack([F.pad(b, (0, rank - b.shape[1])) for _, b, _ in pairs])
        magnitudes = [magnitude for _, _, magnitude in pairs if magnitude is not None]
        return Pair(path, parameter, a, b, torch.stack(magnitudes) if magnitudes else None, part * b.shape[1])

    def _read(self) -> Iterator[Pair]:
        stacks: dict[tuple[str, int], dict[int, str]] = {}
        for target in self.targets:
            named = target.replace(_WRAPPED, "")
            path = named if module_at(self.model, named) is not None else self.names.module(named)
            if path is not None:
                yield self._on_module(target, path)
            elif (member := self.names.expert(named)) is not None:
                stacks.setdefault((member.stack, member.part), {})[member.expert] = target
            else:
                raise ValueError(f"it adapts {named}, which this model does not have")
        for (stack, part), by_expert in stacks.items():
            yield self._stacked(stack, part, by_expert)

    def pairs(self) -> list[Pair]:
        if not self.targets:
            raise ValueError("it holds no lora_A and lora_B")
        pairs = list(self._read())
        for pair in pairs if self.options.start in STARTS_FROM_WEIGHTS else ():
            if pair.parameter is not None and not isinstance(self.model.get_submodule(pair.path), nn.Embedding):
                raise ValueError(f"its init_lora_weights is {self.options.start!r}, and {pair.path} is no linear")
        return pairs
