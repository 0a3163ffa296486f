"""The experts of a mixture, which transformers keeps as one three-dimensional parameter for each projection."""

from collections import Counter

from torch import nn

from ...compat.modules import Convolution, parameter_table
from ...nn.overlays import matrices_in
from .roles import Roles
from .segments import Linear, Segment

_ROLES: dict[str, Roles] = {
    "gate_up_proj": ("gate", "up"),
    "gate_proj": ("gate",),
    "up_proj": ("up",),
    "down_proj": ("down",),
}


def _stacks(module: nn.Module) -> dict[str, nn.Parameter]:
    names = (*_ROLES, "weight") if "Experts" in type(module).__name__ else _ROLES
    own = {} if isinstance(module, Convolution) else parameter_table(module)
    return {name: stack for name, stack in own.items() if name in names and stack is not None and stack.dim() == 3}


def experts_in(block: nn.Module) -> tuple[Linear, ...]:
    seen: Counter[str] = Counter()

    def named(roles: Roles) -> str:
        name = "_".join(("experts", *roles))
        seen[name] += 1
        return name if seen[name] == 1 else f"{name}_{seen[name]}"

    found = []
    for path, module in block.named_modules():
        for parameter, stack in _stacks(module).items() if path else ():
            roles = _ROLES.get(parameter, ())
            rows = matrices_in(module, stack.shape).shape[0]
            name = named(roles)
            if len(roles) == 2 and getattr(module, "is_concatenated", True) and rows % 2 == 0:
                segments = tuple(Segment(named((role,)), (role,), rows // 2) for role in roles)
            else:  # gpt-oss alternates the rows of its gate and up
                segments = (Segment(name, roles, rows),)
            found.append(Linear(path, name, segments, parameter=parameter))
    return tuple(found)
