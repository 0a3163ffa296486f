"""The targets beside what each kind of machine measured."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..op_cases import LAYERS
from ..results import FLOOR, LIMIT, OURS, Result, Speeds, ratio, saved_ratio
from .page import table


class Target(NamedTuple):
    what: str
    case: str
    measure: Callable[[Result], float]
    bound: float
    bound_on_avx512: float | None = None
    at_least: bool = False

    def goal(self) -> str:
        wider = f"; {self.bound_on_avx512:.2f} on AVX-512" if self.bound_on_avx512 else ""
        return f"{'≥' if self.at_least else '≤'} {self.bound:.2f}{wider}"

    def outcome(self, speeds: Speeds) -> str:
        if self.case not in speeds["cases"]:
            return "not measured"
        bound = self.bound_on_avx512 if self.bound_on_avx512 and "AVX-512" in speeds["device"] else self.bound
        figure = self.measure(speeds["cases"][self.case])
        met = figure >= bound if self.at_least else figure <= bound
        return f"{figure:.2f}" if met else f"**{figure:.3f}, missed**"


def _time(rival: str, over: str) -> Callable[[Result], float]:
    return lambda result: ratio(result, rival, over)


def _saved_over_pefts(result: Result) -> float:
    return saved_ratio(result) / saved_ratio(result, "peft")


def _cpu_targets() -> Iterator[Target]:
    steps = {precision: f"step-vit-{precision}" for precision in ("fp32", "bf16", "autocast")}
    for (precision, case), bound in zip(steps.items(), (1.25, 1.6, 1.7), strict=True):
        yield Target(f"ViT-B step / limit, {precision}", case, _time(OURS, LIMIT), bound)
    for precision, case in steps.items():
        yield Target(f"ViT-B step / frozen step, {precision}", case, _time(OURS, FLOOR), 1.0, 0.95)
    for precision, case in steps.items():
        yield Target(f"PEFT's step / ours, {precision}", case, _time("peft", OURS), 1.2, 1.3, at_least=True)
    for precision in ("fp32", "bf16"):
        yield Target(f"BLIP step / frozen step, {precision}", f"step-blip-{precision}", _time(OURS, FLOOR), 1.0)
    for model, name in (("vit", "ViT-B"), ("blip", "BLIP")):
        for precision in ("fp32", "bf16"):
            case = f"step-{model}-{precision}"
            yield Target(f"{name}'s saved activations / frozen, {precision}", case, saved_ratio, 1.0)
    for precision in ("fp32", "bf16"):
        llama, decoding = f"step-llama-{precision}", f"decoding-{precision}"
        yield Target(f"Llama step / PEFT's, {precision}", llama, _time(OURS, "peft"), 0.85)
        yield Target(f"Llama's saved activations / PEFT's, {precision}", llama, _saved_over_pefts, 0.70)
        yield Target(f"Unmerged decoding / the plain model, {precision}", decoding, _time(OURS, FLOOR), 1.15)
    for precision in ("fp32", "bf16"):
        for layer in LAYERS:
            case = f"linear-{precision}-tt-{layer}-rows1576-width768-rank16"
            yield Target(f"TT `{layer}` / frozen linear, {precision}", case, _time(OURS, FLOOR), 1.12)


CPU = list(_cpu_targets())
H100 = [
    Target("ViT-B step / frozen step, bf16, batch 64", "step-vit-bf16", _time(OURS, FLOOR), 1.10),
    Target("the same at batch 16, both as graphs", "first-look-graphs", _time(OURS, FLOOR), 1.15),
]


def section(targets: Sequence[Target], machines: Sequence[Speeds]) -> str:
    rows = [
        [target.what, target.goal(), *([target.outcome(m) for m in machines] or ["not measured"])] for target in targets
    ]
    return table(["ratio", "target", *([machine["device"] for machine in machines] or ["measured"])], rows)
