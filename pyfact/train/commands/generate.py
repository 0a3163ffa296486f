"""A language model's reply, printed as it comes."""

import sys

import torch

from ..data.chats import SYSTEM, USER, Chat, Turn
from ..data.text_files import MAX_LINE_BYTES
from ..notes import note
from ..tasks import served
from ..tasks.language import Language
from ..tasks.on_text import typed
from ..tasks.trained import Trained
from ..text.replies import Sampling


def _standard_input() -> str:
    if sys.stdin.isatty():
        note("type the prompt, and end it with Ctrl-D on a line of its own")
    text = sys.stdin.read(MAX_LINE_BYTES + 1)
    if len(text) > MAX_LINE_BYTES:
        raise ValueError(f"the prompt is longer than {MAX_LINE_BYTES >> 20} MiB")
    return text.removeprefix("\ufeff")


def generate(
    trained: Trained, prompt: str | None, *, system: str | None, as_chat: bool | None, sampling: Sampling, seed: int
) -> None:
    """Without `as_chat`, the prompt is a user's message if the adapter was trained on chats."""
    if trained.kind != Language.kind:
        raise ValueError(f"{trained.folder} was trained for {trained.kind}, and only a language model generates")
    if system is not None and as_chat is False:
        raise ValueError("--system is a message of a chat, so leave out --no-chat")
    turns = [] if system is None else [Turn(SYSTEM, typed(system, "--system"))]
    turns.append(Turn(USER, typed(_standard_input() if prompt is None else prompt, "the prompt")))
    task = served(trained)
    assert isinstance(task, Language)
    if as_chat is not None:
        task.is_chat = as_chat
    torch.manual_seed(seed)
    task.reply(Chat(tuple(turns), place=trained.folder), sampling, streams=True)
