"""FacT's VTAB-1K recipe: choose on the validation list, retrain on all 1,000 images, score the test list."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import TypedDict

from ..data.examples import Example, Splits
from ..data.sources import vtab_lists
from ..run.run_folder import METRICS, write_json
from ..settings import Settings
from ..tasks.classification import Classification
from ..tasks.trained import Trained
from .finetune import finetune, recorded

SCALES = (0.01, 0.1, 1.0, 10.0, 100.0)
LISTS = ("train800", "val200", "train800val200", "test")
# Each task, with the start of the folder names that it goes by.
GROUPS = {
    "natural": {
        "CIFAR-100": ("cifar",),
        "Caltech101": ("caltech",),
        "DTD": ("dtd",),
        "Flowers102": ("oxfordflowers", "flowers"),
        "Pets": ("oxfordiiitpet", "oxfordpet", "pet"),
        "SVHN": ("svhn",),
        "Sun397": ("sun397",),
    },
    "specialized": {
        "Camelyon": ("patchcamelyon", "camelyon"),
        "EuroSAT": ("eurosat",),
        "Resisc45": ("resisc",),
        "Retinopathy": ("diabeticretinopathy", "retinopathy"),
    },
    "structured": {
        "Clevr-Count": ("clevrcount",),
        "Clevr-Dist": ("clevrdist",),
        "DMLab": ("dmlab",),
        "KITTI-Dist": ("kitti",),
        "dSpr-Loc": ("dspritesloc", "dsprloc"),
        "dSpr-Ori": ("dspritesori", "dsprori"),
        "sNORB-Azim": ("smallnorbazi", "snorbazi"),
        "sNORB-Ele": ("smallnorbele", "snorbele"),
    },
}
TASK_COUNT = sum(map(len, GROUPS.values()))


class TaskResult(TypedDict):
    accuracy: float
    rank: int
    scale: float
    validation_accuracy: float


class Summary(TypedDict):
    tasks: Mapping[str, TaskResult]
    groups: dict[str, float]
    average: float


def identify(folder_name: str) -> tuple[str, str]:
    """The group and the paper's name of a task folder."""
    plain = re.sub(r"[\W_]", "", folder_name.casefold())
    known = (
        (group, task) for group, tasks in GROUPS.items() for task, starts in tasks.items() if plain.startswith(starts)
    )
    return next(known, ("other", folder_name))


def find_tasks(folder: Path) -> list[Path]:
    def lists_in(task: Path) -> list[bool]:
        return [(task / f"{name}.txt").is_file() for name in LISTS]

    tasks = [folder] if any(lists_in(folder)) else sorted(task for task in folder.iterdir() if any(lists_in(task)))
    if not tasks:
        raise FileNotFoundError(
            f"neither {folder} nor a folder in it has the lists {', '.join(f'{n}.txt' for n in LISTS)}"
        )
    for task in tasks:
        if not all(lists_in(task)):
            raise FileNotFoundError(f"{task} has no {LISTS[lists_in(task).index(False)]}.txt")
    return tasks


def _score(settings: Settings, data: Splits[Example], out: Path, overwrite: bool) -> float:
    """The accuracy of one run, from its folder if it has finished before."""
    if (out / METRICS).exists():
        earlier = json.loads((out / METRICS).read_bytes())
        is_same = Settings().with_values(earlier["settings"]).decisive() == recorded(settings).decisive()
        if is_same and Trained(str(out)).config == settings.adapter_config():
            return earlier["accuracy"]
    run = finetune(settings, out, overwrite=overwrite, data=data, evaluate_each_epoch=False)
    return run.evaluation.scores["accuracy"]


def run_task(
    settings: Settings, task: Path, out: Path, scales: Sequence[float], ranks: Sequence[int], overwrite: bool
) -> TaskResult:
    search = vtab_lists(task, "train800", "val200")
    final = vtab_lists(task, "train800val200", "test")
    settings = replace(settings, data=str(task.resolve())).with_defaults(**Classification.defaults)
    trials = {}
    for rank, scale in itertools.product(ranks, scales):
        folder = out / "search" / f"rank{rank}-scale{scale:g}"
        try:
            trials[rank, scale] = _score(replace(settings, rank=rank, scale=scale), search, folder, overwrite)
        except FloatingPointError:  # the largest scales can diverge
            trials[rank, scale] = -1.0
    rank, scale = max(trials, key=trials.__getitem__)
    accuracy = _score(replace(settings, rank=rank, scale=scale), final, out, overwrite)
    return {"accuracy": accuracy, "rank": rank, "scale": scale, "validation_accuracy": trials[rank, scale]}


def summarize(results: Mapping[str, TaskResult]) -> Summary:
    """The paper's average is the mean of the three group means, not of the 19 tasks."""
    by_group: dict[str, list[float]] = {}
    for name, result in results.items():
        by_group.setdefault(identify(name)[0], []).append(result["accuracy"])
    means = {group: fmean(by_group[group]) for group in (*GROUPS, "other") if group in by_group}
    return {
        "tasks": results,
        "groups": means,
        "average": fmean([m for g, m in means.items() if g != "other"] or means.values()),
    }


def format_table(summary: Summary) -> str:
    lines = [f"{'task':<28}{'rank':>5}{'scale':>7}{'test %':>8}"]
    order = [task for tasks in GROUPS.values() for task in tasks]
    for group, mean in summary["groups"].items():
        members = [
            (identify(name)[1], result) for name, result in summary["tasks"].items() if identify(name)[0] == group
        ]
        for task, result in sorted(members, key=lambda member: order.index(member[0]) if member[0] in order else 0):
            lines.append(f"  {task:<26}{result['rank']:>5}{result['scale']:>7g}{100 * result['accuracy']:>8.1f}")
        lines.append(f"{group + ' mean':<40}{100 * mean:>8.1f}")
    lines.append(f"{'average of the group means':<40}{100 * summary['average']:>8.1f}")
    count = len({identify(name)[1] for name in summary["tasks"]} & set(order))
    if count < TASK_COUNT:
        lines.append(
            f"This covers {count} of the {TASK_COUNT} VTAB-1K tasks, so it is not comparable with the paper's."
        )
    return "\n".join(lines)


def run_vtab(
    settings: Settings, folder: Path, out: Path, scales: Sequence[float], ranks: Sequence[int], overwrite: bool = False
) -> Summary:
    for rank, scale in itertools.product(ranks, scales):
        replace(settings, rank=rank, scale=scale).adapter_config()
    names = {task: task.resolve().name for task in find_tasks(folder)}
    summary = summarize(
        {name: run_task(settings, task, out / name, scales, ranks, overwrite) for task, name in names.items()}
    )
    write_json(out / "vtab.json", summary)
    return summary
