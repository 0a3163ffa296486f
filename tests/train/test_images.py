"""Each file gives the picture that a viewer shows, or is named."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from pyfact.train.media.images import open_image
from tests.train.conftest import save, scene

GREY = np.arange(256, dtype="uint8").reshape(16, 16)


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "RGBA", "LA", "CMYK"])
def test_image_modes(mode, tmp_path):
    grey = GREY[:, 0] // 16 * 10 + np.zeros((4, 1), "uint8")
    file = save(tmp_path / ("a.tif" if mode == "CMYK" else "a.png"), Image.fromarray(grey).convert(mode))
    assert np.array_equal(open_image(file), np.stack([grey] * 3, -1))


@pytest.mark.parametrize(
    "name, dtype, white",
    [
        ("a.png", "uint16", 2**16 - 1),
        ("a.pgm", "uint16", 2**16 - 1),
        ("a.tif", "uint16", 2**16 - 1),
        ("a.tif", "int32", 255),
        ("a.tif", "int32", 2**16 - 1),
        ("a.tif", "int32", 2**31 - 1),
        ("a.tif", "float32", 1),
        ("a.tif", "float32", 255),
    ],
)
def test_deep_pictures(name, dtype, white, tmp_path):
    file = save(tmp_path / name, Image.fromarray((GREY * (white / 255)).round(9).astype(dtype)))
    assert np.array_equal(open_image(file), np.stack([GREY] * 3, -1))


def test_signed_16_bits(tmp_path):
    values = Image.fromarray(np.ceil(GREY * (32767 / 255)).astype("uint16"))
    file = save(tmp_path / "a.tif", values, tiffinfo={339: 2})
    assert np.array_equal(open_image(file), np.stack([GREY] * 3, -1))


def test_unsigned_32_bits(tmp_path):
    file = save(tmp_path / "a.tif", Image.fromarray((GREY * np.uint32(0x01010101)).view("int32")))
    signed, unsigned = (struct.pack("<HHIH", 339, 3, 1, sample_format) for sample_format in (2, 1))
    file.write_bytes(file.read_bytes().replace(signed, unsigned))
    assert np.array_equal(open_image(file), np.stack([GREY] * 3, -1))


@pytest.mark.parametrize(
    "dtype, values",
    [
        ("int32", [0, 2**20]),
        ("int32", [0, 4095]),
        ("int32", [-1000, 200]),
        ("float32", [0, 4]),
        ("float32", [0, 10000]),
        ("float32", [1, np.nan]),
    ],
)
def test_a_picture_whose_white_is_ambiguous_is_named(dtype, values, tmp_path):
    with pytest.raises(ValueError, match="deep.tif: its values run from .* ambiguous"):
        open_image(save(tmp_path / "deep.tif", Image.fromarray(np.array([values], dtype))))


def test_transparency_is_white():
    assert open_image(Image.new("RGBA", (1, 1), (0, 0, 0, 0))).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("suffix", ["png", "tif", "heic"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_photos_are_turned_once(suffix, orientation, tmp_path):
    photo, exif = scene(), Image.Exif()
    exif[0x0112] = orientation
    file = save(
        tmp_path / f"a.{suffix}",
        photo,
        exif=exif.tobytes(),
        **{"quality": -1, "chroma": 444} if suffix == "heic" else {},
    )
    photo.getexif()[0x0112] = orientation
    rounding = 2 * (suffix == "heic")  # of its colour space
    np.testing.assert_allclose(np.array(open_image(file), int), ImageOps.exif_transpose(photo), atol=rounding)


@pytest.mark.parametrize(
    "entries",
    [[(0x0112, 3, 1, b"\6"), (0x011A, 2, 3, b"72")], [(0x0112, 2, 2, b"6")]],
    ids=["resolution", "orientation"],
)
def test_an_exif_number_stored_as_text(entries, tmp_path):
    directory = struct.pack("<H", len(entries)) + b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    file = save(tmp_path / "a.jpg", scene(), exif=b"Exif\0\0II*\0\x08\0\0\0" + directory + bytes(4))
    assert np.array_equal(open_image(file), open_image(save(tmp_path / "b.jpg", scene())).rotate(-90, expand=True))


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tif", "heic"])
def test_half_a_file_is_named(suffix, tmp_path):
    file = save(tmp_path / f"half.{suffix}", scene())
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    with pytest.raises(ValueError, match=f"cannot read the image .*half.{suffix}"):
        open_image(file)
