"""One machine's tables in docs/performance.md, and the README's plot."""

import statistics
from collections.abc import Callable, Mapping, Sequence

from matplotlib.figure import Figure, SubFigure

from ..results import FLOOR, LIMIT, OURS, Result, Speeds, ratio, saved_ratio
from .page import DOCS, hardware, table

RIVALS = {
    LIMIT: "limit",
    OURS: "pyfact",
    "our lora": "pyfact LoRA",
    "fused": "our GEMM",
    "cublas": "cuBLAS",
    "unfused": "unfused",
    "compiled": "torch.compile",
    "addmm": "addmm_",
    "eager": "eager",
    "peft": "PEFT LoRA",
    "oneDNN": "oneDNN",
}
COLOURS = {OURS: "#d1495b", "compiled": "#30638e", "eager": "#8d8d8d", "peft": "#edae49"}
FORMATS = {"tt": "TT", "tucker": "Tucker", "matrix_batch": "Matrix-Batch"}
NAMES = {
    "linear": "{format} {layer}",
    "weight": "{format} dense weight",
    "uniadapter": "UniAdapter {rank}",
    "step": "Step: {model}",
    "first look": "Step, untuned: {model}",
    "image": "One image through ViT-B, unmerged",
    "decoding": "Decoding on SmolLM2-135M, unmerged",
    "gemm": "{rows:,} row(s)",
}


def label(case: Result) -> str:
    tags = case["tags"]
    op, sweep = str(tags["op"]), str(tags.get("sweep") or "")
    if op == "pfa":
        parts = ["PFA forward + backward" if tags["backward"] else "PFA forward"]
    else:
        parts = [NAMES[op].format(format=FORMATS.get(str(tags.get("kind"))), **tags)]
    if sweep and (op, sweep) != ("uniadapter", "rank"):
        parts.append(f"{sweep} {tags[sweep]:,}")
    return ", ".join([*parts, str(tags["precision"]), *["as graphs"] * bool(tags["graphs"])])


def _present(cases: Sequence[Result]) -> Mapping[str, str]:
    return {name: title for name, title in RIVALS.items() if any(name in case["rivals"] for case in cases)}


def times(cases: Sequence[Result]) -> str:
    rivals = _present(cases)
    rows = [
        [
            label(case),
            f"{statistics.median(case['rivals'][FLOOR]['microseconds']) / 1000:,.2f}",
            *(f"{ratio(case, name):.2f}" if name in case["rivals"] else "" for name in rivals),
        ]
        for case in cases
    ]
    return table(["work", "floor, ms", *rivals.values()], rows)


def gains(cases: Sequence[Result]) -> str:
    def row(case: Result) -> list[str]:
        links = [("eager", "library"), ("library", OURS), (OURS, "bf16")]
        factors = [f"{ratio(case, *link):.2f}" if link[1] in case["rivals"] else "" for link in links]
        return [label(case), *factors]

    return table(["work", "fusion", "our GEMM", "bf16 autocast"], map(row, cases))


def memory(cases: Sequence[Result]) -> str:
    rivals = {FLOOR: FLOOR} | {name: title for name, title in _present(cases).items() if name != LIMIT}

    def cell(case: Result, name: str) -> str:
        found = case["rivals"].get(name)
        return f"{found['saved_bytes'] / 1e6:,.0f} / {found['peak_bytes'] / 1e6:,.0f}" if found else ""

    return table(["work", *rivals.values()], [[label(case), *(cell(case, name) for name in rivals)] for case in cases])


def captions(cases: Sequence[Result]) -> str:
    (case,) = cases
    peaks = [case["rivals"][name]["peak_bytes"] / 1e6 for name in (OURS, "unfolded")]
    return (
        f"With {case['tags']['layers']} layers it is {ratio(case, 'unfolded', OURS):.1f} times as fast as unfolded "
        f"scoring, and peaks at {peaks[0]:,.0f} MB against {peaks[1]:,.0f} MB."
    )


def section(speeds: Speeds) -> str:
    def of(*ops: str, sweeps: bool = False) -> list[Result]:
        cases = speeds["cases"].values()
        return [c for op in ops for c in cases if c["tags"]["op"] == op and bool(c["tags"].get("sweep")) == sweeps]

    ops = "linear", "weight", "uniadapter", "pfa"
    parts: list[tuple[str, Callable[[Sequence[Result]], str], list[Result]]] = [
        (
            "Whole models, as a multiple of the floor's time:",
            times,
            of("first look", "step", "image", "decoding") + of("first look", sweeps=True),
        ),
        ("Where the gain comes from, as speed-ups:", gains, [c for c in of("step") if "library" in c["rivals"]]),
        ("Saved activations / peak memory beyond weights and inputs, in MB:", memory, of("step")),
        ("A ViT-B layer's frozen matmuls alone, as a multiple of `F.linear`'s time:", times, of("gemm")),
        ("Single ops:", times, of(*ops)),
        ("Sweeps, each of which changes one size:", times, of(*ops, sweeps=True)),
        ("Folded scoring of 128 captions against one clip:", captions, of("captions")),
    ]
    filled = [f"{title}\n\n{write(cases)}" for title, write, cases in parts if cases]
    return "\n\n".join([f"### {speeds['device']}", f"{hardware(speeds)}.", *filled])


def _plot_row(row: SubFigure, device: str, steps: Sequence[Result]) -> None:
    panels = {f"Step time, {step['tags']['precision']}": [ratio(step, name) for name in COLOURS] for step in steps}
    panels["Activations saved"] = [saved_ratio(steps[0], name) for name in COLOURS]
    for axes, (title, values) in zip(row.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        bars = axes.barh([RIVALS[name] for name in COLOURS], values, color=list(COLOURS.values()))
        axes.bar_label(bars, fmt="%.2f×", padding=3, bbox={"facecolor": "white", "edgecolor": "none", "pad": 0})
        axes.axvline(1, color="black", linewidth=1, linestyle=":")
        axes.set(title=title, xlabel="multiple of the frozen model's", xlim=(0, 1.25 * max(values)), ylim=(3.6, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    row.suptitle(f"{steps[0]['tags']['model']}, on {device}", fontsize=10)


def plot(machines: Sequence[Speeds]) -> None:
    """A row for each machine that has timed the step."""
    plotted = "step-vit-fp32", "step-vit-bf16"
    rows = {
        speeds["device"]: steps
        for speeds in machines
        if (steps := [speeds["cases"][name] for name in plotted if name in speeds["cases"]])
    }
    if not rows:
        return
    figure = Figure(figsize=(9, 2.3 * len(rows)), layout="constrained")
    for row, (device, steps) in zip(figure.subfigures(len(rows), squeeze=False).flat, rows.items(), strict=True):
        _plot_row(row, device, steps)
    figure.savefig(DOCS / "speed.png", dpi=110)
