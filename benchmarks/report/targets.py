"""What a step on an H100 aims at, beside what each GPU measured."""

from collections.abc import Sequence

from ..results import OURS, Speeds, ratio
from .page import table

# By case: what it is, and the most that it should take, as a multiple of the frozen model's time.
H100 = {
    "step-vit-bf16": ("ViT-B step / frozen step, bf16, batch 64", 1.10),
    "first-look-graphs": ("the same at batch 16, both as graphs", 1.15),
}
NOT_MEASURED = "not measured"


def _measured(case: str, gpu: Speeds) -> str:
    return f"{ratio(gpu['cases'][case], OURS):.2f}" if case in gpu["cases"] else NOT_MEASURED


def section(gpus: Sequence[Speeds]) -> str:
    rows = [
        [what, f"≤ {most:.2f}", *([_measured(case, gpu) for gpu in gpus] or [NOT_MEASURED])]
        for case, (what, most) in H100.items()
    ]
    return table(["ratio", "target", *([gpu["device"] for gpu in gpus] or ["measured"])], rows)
