"""Decodes an image's bytes as people see it, and encodes it again for a page, a server or a file of rows."""

import base64
import io
import warnings

import PIL.Image
import PIL.ImageOps

from fsdpqlora.data.readers.rows import BadRow
from fsdpqlora.errors import first_line

# Pillow hands some other formats to programs such as Ghostscript, which a stranger's file must not reach.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
MAX_PIXELS = 2**27
THUMBNAIL_SIZE = (192, 192)
ORIENTATION = 0x0112


def decode(content: bytes, name: str) -> PIL.Image.Image:
    """Returns the image upright and in RGB, with any transparency on white."""
    too_large = BadRow("too many pixels", f"{name} has over {MAX_PIXELS:,} pixels, which is the limit. Scale it down.")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = PIL.Image.open(io.BytesIO(content), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            return _in_rgb(PIL.ImageOps.exif_transpose(image), name)
    except BadRow:
        raise
    except PIL.Image.DecompressionBombError:
        raise too_large from None
    except PIL.UnidentifiedImageError:
        raise BadRow("broken image", f"{name} is not an image in one of the formats {', '.join(FORMATS)}.") from None
    except Exception as error:  # each decoder raises its own exception types
        raise BadRow("broken image", f"{name} is damaged or incomplete ({first_line(error)}).") from None


def _in_rgb(image: PIL.Image.Image, name: str = "an image") -> PIL.Image.Image:
    if image.mode in ("I", "F"):
        raise BadRow("odd image", f"{name} has 32-bit values, whose white is not known. Save it with 8 or 16 bits.")
    if image.mode.startswith("I;16"):  # `convert` would turn all but the darkest of a 16-bit scan white
        image = image.convert("I").point(lambda value: value / 257)
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def as_png(image: PIL.Image.Image) -> bytes:
    _in_rgb(PIL.ImageOps.exif_transpose(image)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind.lower()};base64,{base64.b64encode(content).decode()}"


def thumbnail_url(content: bytes) -> str:
    image = decode(content, "an image")
    image.thumbnail(THUMBNAIL_SIZE)
    image.save(file := io.BytesIO(), "JPEG", quality=80)
    return data_url(file.getvalue(), "jpeg")


def portable_url(content: bytes) -> str:
    """Returns a data URL that any server sees as `decode` does. Servers differ on rotation and transparency."""
    image = PIL.Image.open(io.BytesIO(content), formats=FORMATS)
    is_plain = image.mode in ("RGB", "L") and not image.has_transparency_data
    if image.format in ("JPEG", "PNG") and is_plain and image.getexif().get(ORIENTATION, 1) == 1:
        return data_url(content, image.format)
    return data_url(as_png(image), "png")
