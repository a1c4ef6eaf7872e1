"""TIFF files of several pages, as microscopes and scanners write them."""

import io

from PIL import Image

from official_ext.data import images
from official_ext.data.formats import folders
from official_ext.data.source import BadFileError

MAX_PAGES = 10_000

_SUBFILE_TYPE, _OVERVIEW_OR_MASK = 254, 0b101


def pages(path: str) -> list[int]:
    """The pages that have the first one's size, which leaves out thumbnails. Any other file has only page 0."""
    if folders.suffix(path) not in (".tif", ".tiff"):
        return [0]
    found = [0]
    try:
        with Image.open(path, formats=["TIFF"]) as stack:
            size = stack.size
            for page in range(1, MAX_PAGES + 1):
                stack.seek(page)
                if stack.size == size and not stack.getexif().get(_SUBFILE_TYPE, 0) & _OVERVIEW_OR_MASK:
                    found.append(page)
    except EOFError:
        return found
    except Exception as error:  # Pillow raises many kinds of error on damaged bytes.
        if len(found) == 1:
            return found  # The decoder says what is wrong with it.
        raise BadFileError(path, f"is broken after page {len(found)} ({error}). Replace it or remove it.") from None
    raise BadFileError(path, f"has more than the limit of {MAX_PAGES:,} pages. Cut it up.")


def read_page(path: str, page: int) -> bytes:
    """One page as a file of its own, for the usual decoder."""
    try:
        with Image.open(path, formats=["TIFF"]) as stack:
            stack.seek(page)
            if stack.width * stack.height > images.MAX_PIXELS:
                raise ValueError(f"it is over the limit of {images.MAX_PIXELS:,} pixels")
            stack.copy().save(content := io.BytesIO(), "TIFF", compression="raw")
    except Exception as error:
        raise BadFileError(path, f"page {page + 1} cannot be read ({error}). Replace the file or remove it.") from None
    return content.getvalue()
