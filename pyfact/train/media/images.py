"""Image files into the picture that a viewer shows."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image

from .references import Picture

pillow_heif.register_heif_opener()

_UPRIGHT = {  # by EXIF orientation
    "2": Image.Transpose.FLIP_LEFT_RIGHT,
    "3": Image.Transpose.ROTATE_180,
    "4": Image.Transpose.FLIP_TOP_BOTTOM,
    "5": Image.Transpose.TRANSPOSE,
    "6": Image.Transpose.ROTATE_270,
    "7": Image.Transpose.TRANSVERSE,
    "8": Image.Transpose.ROTATE_90,
}
_DECODING_ERRORS = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    RuntimeError,
    struct.error,
    Image.DecompressionBombError,
)
_UNSIGNED = (1,)  # TIFF's sample format


def _scaled_32_bits(image: Image.Image) -> np.ndarray:
    """Such a file does not say which value is white. It is the top of the usual range that the picture fills."""
    values, tags = np.asarray(image), getattr(image, "tag_v2", {})
    if image.mode == "F":
        whites = [2**8 - 1]
    elif tags.get(ExifTags.Base.SampleFormat, _UNSIGNED) == _UNSIGNED:
        values, whites = values.view(np.uint32), [2**8 - 1, 2**16 - 1, 2**32 - 1]
    elif tags.get(ExifTags.Base.BitsPerSample) == (16,):  # Pillow widens signed 16 bits
        whites = [2**15 - 1]
    else:
        whites = [2**8 - 1, 2**16 - 1, 2**31 - 1]
    low, high = float(values.min()), float(values.max())
    white = 1 if high <= 1 else next((white for white in whites if white / 16 < high <= white), None)
    if white is None or not low >= 0:
        raise ValueError(
            f"its values run from {low:g} to {high:g}, so which is white is ambiguous; "
            "save it with 8 or 16 bits, or as floats from 0 to 1"
        )
    return values * (255 / white) + 1e-3  # the excess keeps a whole number from being rounded down


def rgb(image: Image.Image) -> Image.Image:
    """With anything transparent on white. Deep greys are scaled, where `convert` would clip them."""
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    elif image.mode in ("I", "F"):
        image = Image.fromarray(_scaled_32_bits(image).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def shown(image: Image.Image) -> Image.Image:
    """In RGB and upright. `exif_transpose` would write all tags back, and fail on one of the wrong type."""
    picture = rgb(image)  # first, since loading a TIFF turns it and removes the tag
    turn = _UPRIGHT.get(str(image.getexif().get(ExifTags.Base.Orientation)))
    return picture if turn is None else picture.transpose(turn)


@contextmanager
def opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except _DECODING_ERRORS as error:
        unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = "it is empty, damaged, or in no format that Pillow reads" if unknown else error
        raise ValueError(f"cannot read the image {file}: {cause}") from error


def open_image(picture: Picture) -> Image.Image:
    if isinstance(picture, Image.Image):
        return rgb(picture)
    with opened(picture) as image:
        return shown(image)
