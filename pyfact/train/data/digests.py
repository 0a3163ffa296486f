"""Examples known by their content, whatever their files are called, and the record of those that were trained on."""

import base64
import hashlib
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from PIL import Image

from ..media.folders import files_in, is_image
from ..threads import in_threads
from .examples import Content, Listed, content_key

DIGEST_BYTES = 6
MOST_RECORDED = 2**20  # in base64, half of what adapter.json may hold


def _of_bytes(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:DIGEST_BYTES]


def _of_path(path: Path) -> bytes:
    with suppress(OSError):
        if path.is_dir():
            return digest_of(tuple(file for file in files_in(path) if is_image(file)))
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()[:DIGEST_BYTES]
    return _of_bytes(os.fsencode(path))  # decoding will say what is wrong with it


def digest_of(content: Content) -> bytes:
    """Adapters store these, so they must never change."""
    if isinstance(content, Path):
        return _of_path(content)
    if isinstance(content, Image.Image):
        return _of_bytes(content.tobytes())
    if isinstance(content, str):
        return _of_bytes(content.encode())
    return _of_bytes(b"".join(map(digest_of, content)))


class Digests:
    """Those of some examples. Each file is read once."""

    def __init__(self, examples: Sequence[Listed]) -> None:
        contents = {content_key(example.content): example.content for example in examples}
        digests = in_threads(digest_of, list(contents.values()), "comparing files")
        self._by_key = dict(zip(contents, digests, strict=True))

    def of_content(self, example: Listed) -> bytes:
        return self._by_key[content_key(example.content)]

    def of_example(self, example: Listed) -> bytes:
        content = self.of_content(example)
        return _of_bytes(content + example.prompt.casefold().encode()) if example.prompt else content


@dataclass(frozen=True)
class TrainedOn:
    """The digests of the examples that an adapter has trained on, in all its runs."""

    digests: frozenset[bytes] = frozenset()
    is_complete: bool = True

    def including(self, digests: Iterable[bytes]) -> "TrainedOn":
        return TrainedOn(self.digests.union(digests), self.is_complete)

    def as_json(self) -> dict[str, object]:
        """Past the limit the lowest are kept, since a split by content would hold those out."""
        kept = sorted(self.digests)[:MOST_RECORDED]
        return {
            "digests": base64.b64encode(b"".join(kept)).decode(),
            "complete": self.is_complete and len(kept) == len(self.digests),
        }

    @classmethod
    def from_json(cls, record: dict) -> Self:
        joined = base64.b64decode(record["digests"], validate=True)
        digests = (joined[start : start + DIGEST_BYTES] for start in range(0, len(joined), DIGEST_BYTES))
        return cls(frozenset(digests), bool(record["complete"]))
