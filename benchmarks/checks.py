"""What a rival's results must be before it is timed. Each is an output and then its gradients."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Results = Callable[[], Sequence[Tensor]]

LOSS_TOLERANCE = 0.05  # of a rival that is judged by its cosine
LENGTH_TOLERANCE = 0.2  # a cosine cannot see a wrong scale


def _pairs(results: Results, expected: Results) -> list[tuple[Tensor, Tensor]]:
    """One seed gives all rivals the same dropout mask, if the compiler is told to use torch's generator."""
    torch.manual_seed(0)
    actual = results()
    torch.manual_seed(0)
    return [(a.detach().float(), e.detach().float()) for a, e in zip(actual, expected(), strict=False)]


def _error(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual - expected).norm() / expected.norm()


def _errors(results: Results, expected: Results) -> list[Tensor]:
    return [_error(*pair) for pair in _pairs(results, expected)]


def _require(name: str, what: str, error: Tensor, bound: float | Tensor) -> None:
    if not error <= bound:
        raise AssertionError(f"{name}: {what} is off by {error:.1e}, and {bound:.1e} is allowed")


def check_each(name: str, results: Results, expected: Results, yardstick: Results | None, dtype: torch.dtype) -> None:
    """Each result on its own, to the precision of products in `dtype`."""
    errors = _errors(results, expected)
    tolerance = 2e-3 if dtype == torch.float32 else 8e-2  # a whole model's gradients, and ReLUs that flip
    bounds: list[float | Tensor] = [tolerance] * len(errors)
    if yardstick is not None:  # eager may be lucky in a loss, so one rounding is always allowed
        bounds = [(2 * error).clamp(min=torch.finfo(dtype).eps) for error in _errors(yardstick, expected)]
    for index, (error, bound) in enumerate(zip(errors, bounds, strict=True)):
        _require(name, f"result {index}", error, bound)


def check_cosine(name: str, results: Results, expected: Results, least: float) -> float:
    """The cosine of all gradients as one vector, or of the output if there are none."""
    output, *gradients = _pairs(results, expected)
    if gradients:
        _require(name, "the loss", _error(*output), LOSS_TOLERANCE)
    sides = zip(*(gradients or [output]), strict=True)
    actual, wanted = (torch.cat([tensor.flatten() for tensor in side]).double() for side in sides)
    cosine = actual @ wanted / (actual.norm() * wanted.norm())
    if not cosine >= least:
        raise AssertionError(f"{name}: its cosine is {cosine:.4f}, and at least {least} is required")
    _require(name, "the length", _error(actual.norm(), wanted.norm()), LENGTH_TOLERANCE)
    return float(cosine)
