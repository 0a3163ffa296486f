"""Image files into pixels."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

EXTENSIONS = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Picture = Path | Image.Image


def is_visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name != "__MACOSX"


def natural_order(name: object) -> list[int | str]:
    """Sorts frame2 before frame10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(name)))]


def images_in(folder: Path) -> list[Path]:
    """The image files at any depth below a folder, in order."""
    found: list[Path] = []
    for entry in sorted(filter(is_visible, folder.iterdir()), key=lambda path: natural_order(path.name)):
        if entry.is_dir():
            found += images_in(entry)
        elif entry.suffix.lower() in EXTENSIONS:
            found.append(entry)
    return found


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def open_image(picture: Picture) -> Image.Image:
    """Upright and in RGB, with anything transparent on white."""
    if isinstance(picture, Image.Image):
        return _rgb(picture)
    try:
        with Image.open(picture) as image:
            return _rgb(ImageOps.exif_transpose(image))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {picture}: {error}") from error


@dataclass(frozen=True)
class Preprocess:
    """A bicubic resize to a square, then normalisation. It is stored with the adapter, for `predict`."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def resize(self, picture: Picture) -> Image.Image:
        return open_image(picture).resize((self.size, self.size), Image.Resampling.BICUBIC)

    def __call__(self, picture: Picture) -> Tensor:
        pixels = torch.from_numpy(np.array(self.resize(picture))) / 255
        return ((pixels - torch.tensor(self.mean)) / torch.tensor(self.std)).permute(2, 0, 1)
