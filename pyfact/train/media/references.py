"""What stands for a picture or a clip until it is decoded."""

from collections.abc import Hashable
from pathlib import Path

from PIL import Image

Picture = Path | Image.Image
Media = Picture | tuple[Picture, ...]


def media_key(media: Media) -> Hashable:
    """Images in memory cannot be hashed."""
    return media if isinstance(media, Path) else id(media)
