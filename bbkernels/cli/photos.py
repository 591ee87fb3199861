"""Opens a photo as a viewer shows it: upright, and in 8-bit RGB."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

#: What white may be in an image of more than 8 bits. Scanners often fill only 12 of 16.
WHITES = (255, 4095, 65535)
TIFF_SAMPLE_FORMAT, UNSIGNED, SIGNED = 339, 1, 2
MOST_ASPECT = 16


def in_8_bits(values: np.ndarray) -> np.ndarray:
    """Scaled to the first white that holds them. Others, such as a CT scan's, are stretched from least to greatest."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    whites = [white for white in (1,) * (values.dtype.kind == "f") + WHITES if low >= 0 and high <= white]
    if whites:
        low, high = 0, whites[0]
    scaled = (values.astype(np.float64) - low) / (high - low or 1)
    return np.rint(255 * np.nan_to_num(scaled).clip(0, 1)).astype(np.uint8)


def as_seen(photo: Image.Image) -> Image.Image:
    samples = getattr(photo, "tag_v2", {}).get(TIFF_SAMPLE_FORMAT, (UNSIGNED,))[0]
    photo = ImageOps.exif_transpose(photo)
    # Pillow takes all 32-bit integers for signed, and all bytes for unsigned. Its `convert` would clip.
    if photo.mode == "I" and samples == UNSIGNED:
        photo = Image.fromarray(in_8_bits(np.asarray(photo).view(np.uint32)))
    elif photo.mode == "L" and samples == SIGNED:
        photo = Image.fromarray(in_8_bits(np.asarray(photo).view(np.int8)))
    elif photo.mode.startswith(("I", "F")):
        photo = Image.fromarray(in_8_bits(np.asarray(photo)))
    return Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA")).convert("RGB")


def open_photo(path: Path) -> Image.Image:
    try:
        with Image.open(path) as file:
            photo = as_seen(file)
    except Image.DecompressionBombError as error:
        raise ValueError(f"{path} is too large to open; scale it down first. {error}") from error
    except (OSError, SyntaxError, ValueError) as error:  # Pillow raises each of these for a damaged file
        raise ValueError(f"Cannot read {path} as a photo: {error}") from error
    # Only the middle is classified, and resizing all of a long strip could take gigabytes.
    width, height = (min(side, MOST_ASPECT * min(photo.size)) for side in photo.size)
    left, top = (photo.width - width) // 2, (photo.height - height) // 2
    return photo.crop((left, top, left + width, top + height))
