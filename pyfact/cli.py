"""The commands. Each imports what it needs, so that `--help` is quick."""

import json
import os
from pathlib import Path
from typing import Annotated

import torch
import typer
from typer import Argument, Option

from . import checks
from .backends import why_not
from .formats.starts import INITS
from .info import report
from .train.notes import is_main_process, printable, some
from .train.settings import METHODS, make_settings

app = typer.Typer(
    help="FacT and UniAdapter fine-tuning on fused kernels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Model = Annotated[str | None, Option(help="A Hub id or a folder.")]
Method = Annotated[str | None, Option(help=f"{', '.join(METHODS)}. Default: tt, or uniadapter for BLIP.")]
Init = Annotated[
    str | None,
    Option(help=f"How TT and Tucker start: {', '.join(INITS)}. Default: the first, but the authors' for VTAB."),
]
Epochs = Annotated[int | None, Option(help="Default: 8, or 3 for a language model, or the preset's.")]
ImageSize = Annotated[int | None, Option(help="Pixels a side. Default: the model's; four patches for the digits.")]
BatchSize = Annotated[
    int | None, Option(help="Over all processes. Default: 32, or 8 for a language model, or the preset's.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what an earlier run left in the output folder.")]
Adapter = Annotated[str, Argument(metavar="DIR", help="An adapter's folder, or its Hub id.")]
Backbone = Annotated[str | None, Option(help="The backbone, if it is not where the adapter says.")]
Precision = Annotated[
    str, Option(help="fp32, bf16, auto (bf16 on a GPU or CPU that has it), or int8: auto, with the blocks in int8.")
]
MaxNewTokens = Annotated[int | None, Option(min=1, help="The longest reply. Default: 512.")]
SkipBad = Annotated[bool, Option("--skip-bad", help="Go on without the files that cannot be read.")]


@app.command()
def finetune(
    model: Annotated[
        str | None,
        Option(help="A Hub id or a folder. Default: a small one that suits the data. The run's first line names it."),
    ] = None,
    data: Annotated[
        str,
        Option(help="digits, a table of chats, texts or files with their labels, class folders, or a VTAB-1K task."),
    ] = "digits",
    eval_data: Annotated[str | None, Option(help="Evaluate on this, instead of a split of --data.")] = None,
    start: Annotated[
        str | None, Option("--from", metavar="DIR", help="Start from this adapter, with its config and preprocessing.")
    ] = None,
    method: Method = None,
    rank: Annotated[int | None, Option(help="FacT's rank (default 8), or UniAdapter's bottleneck (64).")] = None,
    scale: Annotated[
        float | None, Option(help="Default: by the backbone for TT, Tucker and language models; UniAdapter 0.1; or 1.")
    ] = None,
    init: Init = None,
    dropout: Annotated[float | None, Option(help="FacT's rank-space dropout. Default: 0.")] = None,
    drop_path: Annotated[float | None, Option(help="Stochastic depth in the last block. Default: 0.")] = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    lr: Annotated[float | None, Option(help="Peak learning rate. Default: by the task and the method.")] = None,
    weight_decay: Annotated[float | None, Option(help="Default: 0.0001.")] = None,
    steady: Annotated[
        bool | None,
        Option(help="Clip gradients, and bound the rates of the head, u and v. Default: by the task."),
    ] = None,
    max_length: Annotated[
        int | None, Option(help="Longer texts are cut to this many tokens. Default: 2,048, or the model's limit.")
    ] = None,
    tokens_per_pass: Annotated[
        int | None, Option(help="Bounds memory: a batch of text is summed over passes of this size. Default: 2,048.")
    ] = None,
    image_size: ImageSize = None,
    augment: Annotated[bool, Option("--augment", help="Train on random crops and left-right flips.")] = False,
    balance: Annotated[bool, Option("--balance", help="Weigh all classes equally, however rare.")] = False,
    skip_bad: SkipBad = False,
    cache_gb: Annotated[float | None, Option(help="Memory for decoded media, over all processes. Default: 4.")] = None,
    frames: Annotated[int | None, Option(help="Frames taken from each clip. Default: 8.")] = None,
    frame_scores: Annotated[
        str | None, Option(help="cosine (the default), dot, or uniform for no frame-aware attention.")
    ] = None,
    frame_temperature: Annotated[float | None, Option(help="Below 1, the default, the best frames count more.")] = None,
    rerank: Annotated[int | None, Option(help="Candidates per caption for the matching head. Default: 16.")] = None,
    preset: Annotated[str | None, Option(help="vtab: the FacT paper's settings.")] = None,
    precision: Precision = "auto",
    shard: Annotated[bool, Option("--shard", help="With several processes, use FSDP2 instead of DDP.")] = False,
    cuda_graph: Annotated[
        bool, Option("--cuda-graph", help="Replay steps as CUDA graphs. It has not run on a GPU yet.")
    ] = False,
    seed: int = 0,
    out: Annotated[Path, Option(help="Gets the adapter, metrics.json and their pictures.")] = Path("runs/finetune"),
    overwrite: Overwrite = False,
) -> None:
    """Train an adapter and evaluate it. The same command again resumes a run that was killed."""
    given = {name: value for name, value in locals().items() if name not in ("out", "overwrite")}
    make_settings(**given)  # a slip is named before the slow imports
    from .train.commands.finetune import finetune_as_given

    run = finetune_as_given(given, out.expanduser(), overwrite)
    if is_main_process():
        print(printable(run.summary))


@app.command()
def evaluate(
    adapter: Adapter,
    data: Annotated[str, Option(help="As for finetune. Its test split is scored, or else val, or else all of it.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="Gets the JSON. Default: standard output.")] = None,
    model: Backbone = None,
    skip_bad: SkipBad = False,
    include_trained: Annotated[
        bool, Option("--include-trained", help="Score what the adapter was trained on too, as to find wrong labels.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file that is no earlier evaluation.")] = False,
) -> None:
    """Score a saved adapter on what it was not trained on, and list what it gets wrong."""
    from .train.commands import evaluate as scoring
    from .train.tasks.trained import Trained

    if out is not None and not overwrite:
        scoring.check_replaceable(out.expanduser())
    evaluation, report = scoring.evaluate(Trained(adapter, model), data, skip_bad, include_trained)
    if is_main_process() and out is None:
        print(json.dumps(report, indent=2))
    elif is_main_process() and out is not None:
        scoring.write_report(out.expanduser(), evaluation, report)
        print(printable(scoring.summary_line(evaluation, report, out)))


@app.command()
def vtab(
    folder: Annotated[Path, Argument(help="One VTAB-1K task, or a folder of them.")],
    model: Model = None,
    method: Method = None,
    rank: Annotated[list[int] | None, Option(help="Repeat it to choose among ranks. Default: 8.")] = None,
    scale: Annotated[list[float] | None, Option(help="Repeat it for your own grid. Default: 0.01 to 100.")] = None,
    init: Init = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    image_size: ImageSize = None,
    precision: Precision = "auto",
    seed: int = 0,
    out: Path = Path("runs/vtab"),
    overwrite: Overwrite = False,
) -> None:
    """Run the FacT paper's VTAB-1K recipe and print its table. Finished runs are not repeated."""
    from .train.commands import vtab as recipe

    given = {"model": model, "method": method, "epochs": epochs, "batch_size": batch_size, "image_size": image_size}
    settings = make_settings("vtab", init=init, precision=precision, seed=seed, **given)
    summary = recipe.run_vtab(settings, folder, out, scale or recipe.SCALES, rank or [8], overwrite)
    if is_main_process():
        print(recipe.format_table(summary))


@app.command()
def predict(
    adapter: Adapter,
    paths: Annotated[
        list[Path] | None,
        Argument(metavar="[PATH]...", readable=False, help="Images, videos and folders of them, or tables of text."),
    ] = None,
    text: Annotated[list[str] | None, Option(help="A text to label or to reply to. It may be repeated.")] = None,
    top_k: Annotated[int | None, Option(min=1, help="Print this many of the likeliest labels.")] = None,
    style: Annotated[str, Option("--format", help="tsv, csv, or json for one object a line.")] = "tsv",
    question: Annotated[list[str] | None, Option(help="For a question-answering adapter. It may be repeated.")] = None,
    caption: Annotated[list[str] | None, Option(help="For a retrieval adapter. It may be repeated.")] = None,
    plot: Annotated[Path | None, Option(help="Draw each clip's frames with their weights into this image.")] = None,
    max_new_tokens: MaxNewTokens = None,
    model: Backbone = None,
) -> None:
    """Print labels and their probabilities for each image or text, or replies, answers, or how well captions match."""
    from .train.commands.predict import predict as serve
    from .train.results.printer import FORMATS
    from .train.tasks.task import Inquiry
    from .train.tasks.trained import Trained

    checks.check_choice("--format", style, FORMATS)
    if paths and not any(map(os.path.exists, paths)):
        raise FileNotFoundError(f"{some(paths)} {'does' if len(paths) == 1 else 'do'} not exist")
    request = Inquiry(
        paths or (),
        top_k=top_k,
        text=text or (),
        max_new_tokens=max_new_tokens,
        question=question or (),
        caption=caption or (),
        plot=plot,
    )
    failures = serve(Trained(adapter, model), request, style)
    if failures:
        raise typer.Exit(1)


@app.command()
def generate(
    adapter: Adapter,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="Default: all of standard input.")] = None,
    system: Annotated[str | None, Option(help="A system message before the prompt.")] = None,
    chat: Annotated[
        bool | None, Option(help="Reply to the prompt, or go on with it as plain text. Default: as it was trained.")
    ] = None,
    max_new_tokens: MaxNewTokens = None,
    temperature: Annotated[float, Option(min=0, help="At 0 it takes the likeliest tokens; above, it samples.")] = 0.0,
    seed: int = 0,
    model: Backbone = None,
) -> None:
    """Print a language model's reply as it comes."""
    from .train.commands.generate import generate as stream
    from .train.tasks.trained import Trained
    from .train.text.replies import Sampling

    checks.check_number("--temperature", temperature)
    sampling = Sampling(max_new_tokens, temperature)
    stream(Trained(adapter, model), prompt, system=system, as_chat=chat, sampling=sampling, seed=seed)


@app.command()
def export(
    adapter: Adapter,
    to: Annotated[str, Option(help="merged: a plain transformers model. lora: a PEFT folder. onnx: a classifier.")],
    out: Annotated[Path | None, Option(help="The folder to write. Default: beside DIR, as in DIR-onnx.")] = None,
    model: Backbone = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export. Other files stay.")] = False,
) -> None:
    """Write an adapter in a form that loads without pyfact."""
    from .train.commands.export import export as write
    from .train.tasks.trained import Trained

    out = out or Path(f"{Path(adapter).expanduser().resolve()}-{to}")
    write(Trained(adapter, model), to, out.expanduser(), overwrite)
    print(printable(f"wrote {out}"))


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
