"""A chat as the tokens of its tokenizer's own template, with labels on the replies."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ..data.chats import ASSISTANT, PLAIN, USER, Chat, Turn
from .tokens import IGNORED, Encoded, as_tokens, cut_remark, learnt_in

# For a tokenizer that has none: a line break after each message, and the end of text after each reply.
_BARE_TEMPLATE = (
    "{% for message in messages %}{{ message['content'] }}"
    "{% if message['role'] == 'assistant' %}{{ eos_token }}{% else %}{{ '\\n' }}{% endif %}{% endfor %}"
)
_SEAM = "\ufeff"  # text is tokenised apart on its two sides
_TRIAL = (Turn(USER, "question"), Turn(ASSISTANT, "the trial's reply"))
_SPELLED = "spell a special token inside a message, which is read as text"
_LOST = "have text that the model's chat template leaves out"


class _Sequence(NamedTuple):
    ids: list[int]
    labels: list[int]


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _squeezed(text: str) -> str:
    return "".join(text.replace(_SEAM, "").split())


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if tokenizer.eos_token is None:
            raise ValueError(f"the tokenizer of {tokenizer.name_or_path} has no token that ends a text")
        self.tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        self._special = _any_of(token.content for token in added if token.special)
        self._opening = tokenizer.bos_token if tokenizer.bos_token_id in tokenizer("a").input_ids[:1] else ""
        bare = "{{ bos_token }}" * bool(self._opening) + _BARE_TEMPLATE
        self.source = tokenizer.get_chat_template() if tokenizer.chat_template else bare
        tail = self._rendered(_TRIAL).rpartition(_TRIAL[-1].text)[2]
        closing = _any_of(token.content for token in added if token.content.strip()).search(tail)
        # A reply is learnt up to the token that closes it. If the template has none, the end of text does.
        self._past_reply = tail[closing.end() :] if closing else tail
        self._added_to_reply = "" if closing else tokenizer.eos_token
        self.end_of_turn: int = tokenizer.convert_tokens_to_ids(closing[0] if closing else tokenizer.eos_token)

    def _rendered(self, turns: Sequence[Turn], awaits_reply: bool = False) -> str:
        """A special token that a message spells gets a seam, so that it stays text."""
        messages = [
            {"role": turn.role, "content": self._special.sub(lambda m: m[0][0] + _SEAM + m[0][1:], turn.text)}
            for turn in turns
        ]
        try:
            return self.tokenizer.apply_chat_template(
                messages, chat_template=self.source, add_generation_prompt=awaits_reply, tokenize=False
            )
        except TemplateError as error:
            raise ValueError(f"the model's chat template refuses these messages: {error}") from error

    def _tokenised(self, text: str) -> list[int]:
        parts = self.tokenizer(text.split(_SEAM), add_special_tokens=False, verbose=False).input_ids
        return list(itertools.chain.from_iterable(parts))

    def prompt(self, turns: Sequence[Turn]) -> list[int]:
        """What the model reads before it replies, or before it goes on with plain text."""
        if turns[0].role == PLAIN:
            return self._tokenised(self._opening + turns[0].text.removeprefix(self._opening))
        return self._tokenised(self._rendered(turns, awaits_reply=True))

    def _plain(self, turns: Sequence[Turn]) -> _Sequence:
        ids = self.prompt(turns)
        if ids[-1:] != [self.tokenizer.eos_token_id]:
            ids.append(self.tokenizer.eos_token_id)
        return _Sequence(ids, labels=ids)

    def _before_reply(self, turns: Sequence[Turn], whole: str) -> str:
        """The prompt, unless the template shows the chat otherwise once it has its reply."""
        prompt = self._rendered(turns[:-1], awaits_reply=True)
        if whole.startswith(prompt):
            return prompt
        return self._rendered([*turns[:-1], _TRIAL[-1]]).rpartition(_TRIAL[-1].text)[0]

    def _reply(self, turns: Sequence[Turn], remarks: set[str]) -> _Sequence:
        """The last turn is learnt, after the others as the template shows them then."""
        text = self._rendered(turns)
        shown = _squeezed(text)
        for turn in (*(turn for turn in turns if turn.role != ASSISTANT), turns[-1]):
            if _squeezed(turn.text) not in shown:
                remarks.add(_LOST)
        if _SEAM in text:
            remarks.add(_SPELLED)
        ids = self._tokenised(text.removesuffix(self._past_reply) + self._added_to_reply)
        start = _shared_length(self._tokenised(self._before_reply(turns, text)), ids)
        return _Sequence(ids, labels=[IGNORED] * start + ids[start:])

    def _replies(self, turns: Sequence[Turn], max_length: int, remarks: set[str]) -> list[_Sequence]:
        """One sequence, unless the template rewrites what came before a reply, as those that drop reasoning do."""
        sequences: list[_Sequence] = []
        for index in (index for index, turn in enumerate(turns) if turn.is_learnt and index):
            ids, labels = self._reply(turns[: index + 1], remarks)
            if sequences and sequences[-1].ids == ids[: len(sequences[-1].ids)]:
                earlier = sequences.pop().labels
                labels[: len(earlier)] = earlier
            sequences.append(_Sequence(ids, labels))
            if len(ids) > max_length:
                break
        return sequences

    def encode(self, chat: Chat, max_length: int) -> Encoded:
        remarks: set[str] = set()
        try:
            sequences = [self._plain(chat.turns)] if chat.is_plain else self._replies(chat.turns, max_length, remarks)
        except ValueError as error:
            raise ValueError(f"{chat.place}: {error}") from error
        if any(len(ids) > max_length for ids, _ in sequences):
            remarks.add(cut_remark(max_length))
        # Nothing predicts a first token, and in a packed row another sequence would.
        pieces = [as_tokens(input_ids=ids[:max_length], labels=[IGNORED, *ls[1:max_length]]) for ids, ls in sequences]
        return Encoded(list(filter(learnt_in, pieces)), sorted(remarks))
