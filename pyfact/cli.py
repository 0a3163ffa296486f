"""The commands. Each imports what it needs, so that `--help` is quick."""

import os
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Argument, Option

from .backends import why_not
from .info import report
from .train.settings import METHODS, make_settings

app = typer.Typer(
    help="FacT and UniAdapter fine-tuning on fused kernels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Model = Annotated[str | None, Option(help="A Hub id or a folder.")]
Method = Annotated[str | None, Option(help=f"{', '.join(METHODS)}. Default: tt for classes, uniadapter for text.")]
Epochs = Annotated[int | None, Option(help="Default: 8, or the preset's.")]
ImageSize = Annotated[int | None, Option(help="Pixels a side. Default: the model's; four patches for the digits.")]
BatchSize = Annotated[int | None, Option(help="Over all processes. Default: 32, or the preset's.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what an earlier run left in the output folder.")]
Adapter = Annotated[str, Argument(metavar="DIR", help="An adapter's folder, or its Hub id.")]


def _is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


@app.command()
def finetune(
    model: Annotated[
        str | None,
        Option(help="A Hub id or a folder. Default: facebook/dinov2-small, or Salesforce/blip-vqa-base for text."),
    ] = None,
    data: Annotated[
        str,
        Option(help="digits, a folder of class folders, a VTAB-1K task, or a .csv or .jsonl of questions or captions."),
    ] = "digits",
    eval_data: Annotated[str | None, Option(help="Evaluate on this, instead of a split of --data.")] = None,
    method: Method = None,
    rank: Annotated[int | None, Option(help="FacT's rank (default 8), or UniAdapter's bottleneck (64).")] = None,
    scale: Annotated[float | None, Option(help="Default: 1 for FacT, 0.1 for UniAdapter.")] = None,
    dropout: Annotated[float | None, Option(help="FacT's rank-space dropout. Default: 0.")] = None,
    drop_path: Annotated[float | None, Option(help="Stochastic depth in the last block. Default: 0.")] = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    lr: Annotated[float | None, Option(help="Peak learning rate. Default: 0.003 for classes, 0.001 for text.")] = None,
    weight_decay: Annotated[float | None, Option(help="Default: 0.0001.")] = None,
    image_size: ImageSize = None,
    frames: Annotated[int, Option(help="Frames taken from each clip.")] = 8,
    frame_scores: Annotated[str, Option(help="cosine, dot, or uniform for no frame-aware attention.")] = "cosine",
    frame_temperature: Annotated[float, Option(help="Lower values favour the best frames more.")] = 1.0,
    rerank: Annotated[int, Option(help="Candidates per caption that the matching head reranks.")] = 16,
    preset: Annotated[str | None, Option(help="vtab: the FacT paper's settings.")] = None,
    precision: Annotated[str, Option(help="fp32, bf16, or auto: bf16 on a GPU or CPU that has it.")] = "auto",
    shard: Annotated[bool, Option("--shard", help="With several processes, use FSDP2 instead of DDP.")] = False,
    cuda_graph: Annotated[
        bool, Option("--cuda-graph", help="Replay steps as CUDA graphs. It has not run on a GPU yet.")
    ] = False,
    seed: int = 0,
    out: Annotated[Path, Option(help="Gets the adapter, metrics.json and curves.png.")] = Path("runs/finetune"),
    overwrite: Overwrite = False,
) -> None:
    """Train an adapter and evaluate it. The same command again resumes a run that was killed."""
    settings = make_settings(**{name: value for name, value in locals().items() if name not in ("out", "overwrite")})
    from .train.finetune import finetune as run

    metrics = run(settings, out.expanduser(), overwrite=overwrite)
    if _is_main_process():
        names = [name for name in metrics if name.startswith("R@")] or ["accuracy"]
        print(f"held-out {', '.join(f'{name} {metrics[name]:.1%}' for name in names)}; the adapter is in {out}")


@app.command()
def vtab(
    folder: Annotated[Path, Argument(help="One VTAB-1K task, or a folder of them.")],
    model: Model = None,
    method: Method = None,
    rank: Annotated[list[int] | None, Option(help="Repeat it to choose among ranks. Default: 8.")] = None,
    scale: Annotated[list[float] | None, Option(help="Repeat it for your own grid. Default: 0.01 to 100.")] = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    image_size: ImageSize = None,
    seed: int = 0,
    out: Path = Path("runs/vtab"),
    overwrite: Overwrite = False,
) -> None:
    """Run the FacT paper's VTAB-1K recipe and print its table. Finished runs are not repeated."""
    from .train import vtab as recipe

    given = {"model": model, "method": method, "epochs": epochs, "batch_size": batch_size, "image_size": image_size}
    settings = make_settings("vtab", seed=seed, **given)
    summary = recipe.run_vtab(settings, folder, out, scale or recipe.SCALES, rank or [8], overwrite)
    if _is_main_process():
        print(recipe.format_table(summary))


@app.command()
def predict(
    adapter: Adapter,
    files: Annotated[
        list[Path], Argument(metavar="IMAGE...", help="Images; for text also videos or folders of frames.")
    ],
    question: Annotated[list[str] | None, Option(help="For a question-answering adapter. It may be repeated.")] = None,
    caption: Annotated[list[str] | None, Option(help="For a retrieval adapter. It may be repeated.")] = None,
    plot: Annotated[Path | None, Option(help="Draw each clip's frames with their weights into this image.")] = None,
    model: Annotated[str | None, Option(help="The backbone, if it is not where the adapter says.")] = None,
) -> None:
    """Print a label and its probability for each image, or answers, or how well captions match."""
    from .train.trained import Trained

    if missing := [file for file in files if not file.exists()]:
        raise FileNotFoundError(f"{missing[0]} does not exist")
    trained = Trained(adapter, model)
    if trained.kind == "classification":
        if question or caption or plot:
            raise ValueError(f"{adapter} classifies images, so it takes no --question, --caption or --plot")
        for file, label, probability in trained.classify(files):
            print(f"{file}\t{label}\t{probability:.4f}")
        return
    flag, texts, other = (
        ("--question", question, caption) if trained.kind == "questions" else ("--caption", caption, question)
    )
    if not texts or other:
        raise ValueError(f"{adapter} was trained for {trained.kind}: give {flag}, and only that")
    readings = []
    for file in files:
        for text, (result, weights) in zip(texts, trained.read(file, texts), strict=True):
            print(f"{file}\t{text}\t{result}")
            readings.append((file, text, result, weights))
    if plot:
        trained.draw(readings, plot)


@app.command()
def export(
    adapter: Adapter,
    to: Annotated[str, Option(help="merged: a plain transformers model. lora: a PEFT folder.")],
    out: Annotated[Path, Option(help="The folder to write.")],
    model: Annotated[str | None, Option(help="The backbone, if it is not where the adapter says.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a FacT adapter in a form that loads without pyfact."""
    from .train.trained import Trained

    if out.exists() and any(out.iterdir()) and not overwrite:
        raise FileExistsError(f"{out} is not empty; choose another --out, or pass --overwrite")
    Trained(adapter, model).export(to, out)
    print(f"wrote {out}")


@app.command()
def tune(
    width: Annotated[list[int] | None, Option(min=16, help="Model widths. Default: 384, 768, 1024.")] = None,
    rows: Annotated[
        list[int] | None, Option(min=1, help="Tokens per batch. Default: 1576, 6304, 12608, 25216.")
    ] = None,
    rank: Annotated[list[int] | None, Option(min=1, max=128, help="Default: 16, which covers 1 to 16.")] = None,
) -> None:
    """Time the GEMM strategies and tiles on this GPU, and store the winners for the auto back end."""
    if not torch.cuda.is_available():
        raise ValueError("there is no CUDA device to tune; the CPU kernels need no tuning")
    device = torch.device("cuda", torch.cuda.current_device())
    if reason := why_not("triton", device, torch.bfloat16):
        raise ValueError(f"the Triton back end is not available: {reason}")
    from .backends.triton.tune import tune as run
    from .kernels.tuning import user_folder

    for line in run(device, user_folder(), width or [384, 768, 1024], rows or [1576, 6304, 12608, 25216], rank or [16]):
        print(line, flush=True)
    print(f"stored in {user_folder()}")


@app.command()
def info() -> None:
    """Show versions, devices, the back end that each op takes, and why another is not available."""
    print(report())
