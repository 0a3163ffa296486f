"""One machine's tables in docs/performance.md, and the README's plot."""

import statistics
from collections.abc import Callable, Iterable, Sequence

from matplotlib.figure import Figure, SubFigure

from pyfact import __version__

from ..results import FLOOR, LIMIT, OURS, RIVALS, Recorded, Result, Speeds, ratio, saved_ratio
from .page import DOCS, hardware, if_older, table

Rows = Sequence[tuple[str, Result]]  # each case with its label
NOT_IN_COLUMNS = FLOOR, "library", "bf16"
QUANTISED = "int8", "int8-lora", "peft-bnb8", "peft-nf4", "peft-torchao"
OF_OURS = OURS, "lora", "int8", "int8-lora"
OF_PEFT = "peft", "peft-compiled", "peft-chunked"
COLOURS = {"int8": "#7d1d2c", OURS: "#d1495b", "compiled": "#30638e", "eager": "#8d8d8d", "peft": "#edae49"}
FORMATS = {"tt": "TT", "tucker": "Tucker", "matrix_batch": "Matrix-Batch"}
NAMES = {
    "linear": "{format} {layer}",
    "weight": "{format} dense weight",
    "uniadapter": "UniAdapter {rank}",
    "step": "Step: {model}",
    "first look": "Step, untuned: {model}",
    "image": "One image through ViT-B, unmerged",
    "decoding": "Decoding on {model}, unmerged",
    "gemm": "{rows:,} row(s)",
    "gemm in int8": "{rows:,} rows",
    "captions": "With {layers} layers",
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


def _present(cases: Rows, among: Iterable[str]) -> list[str]:
    return [name for name in among if any(name in case["rivals"] for _, case in cases)]


def _each(cases: Rows, among: Sequence[str]) -> list[tuple[str, Result, str]]:
    return [(title, case, name) for title, case in cases for name in among if name in case["rivals"]]


def _ratio_cell(case: Result, rival: str, over: str = FLOOR) -> str:
    return f"{ratio(case, rival, over):.2f}" if {rival, over} <= case["rivals"].keys() else ""


def _floor_cell(case: Result) -> str:
    return f"{statistics.median(case['rivals'][FLOOR]['microseconds']) / 1000:,.2f}"


def _quickest(case: Result, among: Iterable[str]) -> str:
    """Empty if the case has none of them."""
    return min((name for name in among if name in case["rivals"]), key=lambda name: ratio(case, name), default="")


def times(cases: Rows) -> str:
    rivals = _present(cases, (name for name in RIVALS if name not in NOT_IN_COLUMNS))
    rows = [[title, _floor_cell(case), *(_ratio_cell(case, name) for name in rivals)] for title, case in cases]
    return table(["work", "floor, ms", *(RIVALS[name] for name in rivals)], rows)


def standings(cases: Rows) -> str:
    def row(title: str, case: Result, name: str) -> list[str]:
        pairs = (name, FLOOR), (name, LIMIT), ("peft", name), (_quickest(case, OF_PEFT), name)
        saved = f"{saved_ratio(case, name, 'peft'):.2f}" if "peft" in case["rivals"] else ""
        return [title, RIVALS[name], *(_ratio_cell(case, *pair) for pair in pairs), saved]

    header = ["work", "ours", "/ floor", "/ limit", "PEFT / ours", "quickest PEFT / ours", "saved / PEFT's"]
    return table(header, [row(*found) for found in _each(cases, OF_OURS)])


def quantised(cases: Rows) -> str:
    def row(title: str, case: Result, name: str) -> list[str]:
        rival = case["rivals"][name]
        size = f"{rival['weight_bytes'] / case['rivals'][FLOOR]['weight_bytes']:.3f}" if "weight_bytes" in rival else ""
        speeds = _ratio_cell(case, name), _ratio_cell(case, name, "int8")
        return [title, RIVALS[name], *speeds, size, f"{rival['cosine']:.4f}"]

    header = ["work", "rival", "time / floor", "time / pyfact int8", "blocks' weights / floor's", "cosine"]
    return table(header, [row(*found) for found in _each(cases, QUANTISED)])


def int8_gemm(cases: Rows) -> str:
    bare = "int-mm", "qlinear"

    def row(title: str, case: Result) -> list[str]:
        over_floor = [_ratio_cell(case, name) for name in (OURS, *bare)]
        return [title, _floor_cell(case), *over_floor, _ratio_cell(case, OURS, _quickest(case, bare))]

    header = ["work", "floor, ms", "pyfact int8", *(RIVALS[name] for name in bare), "pyfact / the quicker"]
    return table(header, [row(*case) for case in cases])


def gains(cases: Rows) -> str:
    links = ("eager", "library"), ("library", OURS), (OURS, "bf16")
    rows = [[title, *(_ratio_cell(case, *link) for link in links)] for title, case in cases]
    return table(["work", "fusion", "our GEMM", "bf16 autocast"], rows)


def memory(cases: Rows) -> str:
    def cell(case: Result, name: str) -> str:
        found = case["rivals"].get(name, {})
        return f"{found['saved_bytes'] / 1e6:,.0f} / {found['peak_bytes'] / 1e6:,.0f}" if "saved_bytes" in found else ""

    shown = FLOOR, *(name for name in RIVALS if name not in (*NOT_IN_COLUMNS, LIMIT))
    rivals = [name for name in shown if any(cell(case, name) for _, case in cases)]
    rows = [[title, *(cell(case, name) for name in rivals)] for title, case in cases]
    return table(["work", *(RIVALS[name] for name in rivals)], rows)


def captions(cases: Rows) -> str:
    ((title, case),) = cases
    peaks = [case["rivals"][name]["peak_bytes"] / 1e6 for name in (OURS, "unfolded")]
    return (
        f"{title}, it is {ratio(case, 'unfolded', OURS):.1f} times as fast as unfolded scoring, and peaks at "
        f"{peaks[0]:,.0f} MB against {peaks[1]:,.0f} MB."
    )


def section(speeds: Speeds) -> str:
    def of(*ops: str, sweeps: bool = False, having: Sequence[str] = (OURS,)) -> list[tuple[str, Result]]:
        return [
            (label(case) + if_older(case, speeds), case)
            for op in ops
            for case in speeds["cases"].values()
            if case["tags"]["op"] == op and bool(case["tags"].get("sweep")) == sweeps
            if any(name in case["rivals"] for name in having)
        ]

    models = "first look", "step", "image", "decoding"
    ops = "linear", "weight", "uniadapter", "pfa"
    parts: list[tuple[str, Callable[[Rows], str], Rows]] = [
        ("Whole models, as a multiple of the floor's time:", times, of(*models) + of("first look", sweeps=True)),
        ("Our steps against the limit and PEFT:", standings, of("step", having=(LIMIT, "peft"))),
        ("On quantised backbones:", quantised, of(*models, having=QUANTISED)),
        ("Where the gain comes from, as speed-ups:", gains, of("step", having=["library"])),
        ("Saved activations / peak memory beyond weights and inputs, in MB:", memory, of("step")),
        ("A ViT-B layer's frozen matmuls alone, as a multiple of `F.linear`'s time:", times, of("gemm")),
        ("Those matmuls in int8, ours with its rotations and torch's bare:", int8_gemm, of("gemm in int8")),
        ("Single ops:", times, of(*ops)),
        ("Sweeps, each of which changes one size:", times, of(*ops, sweeps=True)),
        ("Folded scoring of 128 captions against one clip:", captions, of("captions", having=["unfolded"])),
    ]
    filled = [f"{title}\n\n{write(cases)}" for title, write, cases in parts if cases]
    return "\n\n".join([f"### {speeds['device']}", f"{hardware(speeds)}.", *filled])


def _bars(case: Recorded, value: Callable[[Result, str], float]) -> dict[str, float]:
    return {name: value(case, name) for name in COLOURS if name in case["rivals"]}


def _title(what: str, step: Recorded) -> str:
    version = step["versions"]["pyfact"]
    return f"{what}, {step['tags']['precision']}" + (f" (pyfact {version})" if version != __version__ else "")


def _plot_row(row: SubFigure, device: str, steps: Sequence[Recorded]) -> None:
    panels = {_title("Step time", step): _bars(step, ratio) for step in steps}
    panels[_title("Activations saved", steps[-1])] = _bars(steps[-1], saved_ratio)
    names = [name for name in COLOURS if any(name in values for values in panels.values())]
    for axes, (title, values) in zip(row.subplots(1, len(panels), sharey=True), panels.items(), strict=True):
        bars = axes.barh(list(map(names.index, values)), list(values.values()), color=[COLOURS[n] for n in values])
        axes.bar_label(bars, fmt="%.2f×", padding=3, bbox={"facecolor": "white", "edgecolor": "none", "pad": 0})
        axes.axvline(1, color="black", linewidth=1, linestyle=":")
        axes.set_yticks(range(len(names)), [RIVALS[name] for name in names])
        axes.set_title(title, fontsize=9)
        axes.set(xlabel="multiple of the frozen model's", xlim=(0, 1.25 * max(values.values())))
        axes.set(ylim=(len(names) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    row.suptitle(f"{steps[0]['tags']['model']}, on {device}", fontsize=10)


def _has_int8(speeds: Speeds) -> bool:
    return any("int8" in case["rivals"] for case in speeds["cases"].values())


def plot(machines: Sequence[Speeds]) -> None:
    """A row for each machine that has timed the step. Those with int8 come first."""
    plotted = "step-vit-fp32", "step-vit-bf16"
    rows = {
        speeds["device"]: steps
        for speeds in sorted(machines, key=_has_int8, reverse=True)
        if (steps := [speeds["cases"][name] for name in plotted if name in speeds["cases"]])
    }
    if not rows:
        return
    figure = Figure(figsize=(9, 2.3 * len(rows)), layout="constrained")
    for row, (device, steps) in zip(figure.subfigures(len(rows), squeeze=False).flat, rows.items(), strict=True):
        _plot_row(row, device, steps)
    figure.savefig(DOCS / "speed.png", dpi=110)
