"""The images and videos below a folder."""

import mimetypes
import re
from collections.abc import Iterator
from pathlib import Path

from ..notes import note, some

IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jfif .jp2 .png .apng .bmp .gif .tif .tiff .webp .avif .heic .heif .hif .ppm .pgm".split()  # noqa: SIM905
)


def is_visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name != "__MACOSX"


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir()


def _media_type(path: Path) -> str:
    return (mimetypes.guess_type(f"file{path.suffix}")[0] or "").partition("/")[0]


def is_video(path: Path) -> bool:
    return _media_type(path) == "video" or path.suffix.lower() in (".mkv", ".m4v", ".flv", ".wmv", ".mts", ".ts")


def natural_order(name: object) -> list[int | str]:
    """Sorts frame2 before frame10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(name)))]


def files_in(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The visible files at any depth, in order. Links are followed, except back to a folder `above`."""
    above |= {folder.resolve()}
    for entry in sorted(filter(is_visible, folder.iterdir()), key=lambda path: natural_order(path.name)):
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in above:
            yield from files_in(entry, above)


def images_in(folder: Path) -> list[Path]:
    files = list(files_in(folder))
    if others := [file.name for file in files if not is_image(file) and _media_type(file) in ("image", "video")]:
        note(f"{folder}: passed over files that are not in a readable image format: {some(others)}")
    return list(filter(is_image, files))
