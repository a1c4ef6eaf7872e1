"""Finds the image that a row names, with or without its folders and its extension."""

import collections
import functools
import os
import re
import urllib.parse
from collections.abc import Callable, Sequence

from official_ext.data.formats import folders
from official_ext.data.formats.folders import split_in as split_in
from official_ext.data.formats.folders import words as words
from official_ext.data.images import IMAGE_SUFFIXES

# Label Studio puts eight hexadecimal digits before the name of an upload.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}[-_]")
_MASK_WORDS = {"mask", "masks", "segmentation", "segmentations", "trimaps", "annotations", "gt", "thumbnails", "thumbs"}


def has_image_suffix(name: str) -> bool:
    return folders.suffix(name) in IMAGE_SUFFIXES


def _key(name: str) -> str:
    """A spreadsheet drops a number's leading zeros, and an upload turns spaces into underscores."""
    stem = os.path.splitext(name)[0] if has_image_suffix(name) else name
    return stem.lstrip("0") if stem.isdecimal() else stem.casefold().replace(" ", "_")


def _narrowed(paths: list[str], keep: Callable[[str], bool]) -> list[str]:
    return list(filter(keep, paths)) or paths if len(paths) > 1 else paths


class ImageIndex:
    """The images under some folders. They are listed only if a name is no plain path."""

    def __init__(self, places: Sequence[str]) -> None:
        self.places = list(dict.fromkeys(places))

    @functools.cached_property
    def _by_ending(self) -> dict[tuple[str, ...], list[str]]:
        """By the last parts of their paths: the name alone, the name with its folder, and so on."""
        found = collections.defaultdict(list)
        for path in dict.fromkeys(path for place in self.places for path in folders.list_images(place)):
            *above, name = self._parts(path)
            parts = (*map(str.casefold, above), _key(name))
            for start in range(len(parts)):
                found[parts[start:]].append(path)
        return dict(found)

    @functools.cached_property
    def _folder_names(self) -> set[str]:
        return {name for ending in self._by_ending for name in ending[:-1]}

    def _parts(self, path: str) -> list[str]:
        place = min((place for place in self.places if path.startswith(os.path.join(place, ""))), key=len, default="")
        return folders.normal(path[len(place) :] if place else os.path.basename(path)).strip(os.sep).split(os.sep)

    def split_of(self, path: str) -> str | None:
        """The split that an image's outermost folders name. Its own folder may be a class, such as `toy_train`."""
        above = self._parts(path)[:-1]
        is_plain = [name for name in above if set(words(name)) & {"images", "img", "imgs"} or folders.split_of(name)]
        return next(filter(None, map(split_in, is_plain)), None)

    def _ending_in(self, written: str) -> list[str]:
        *above, name = [part for part in written.split("/") if part not in ("", ".", "..")] or [""]
        parts = (*map(str.casefold, above), _key(name))
        for start in range(len(parts)):
            if found := self._by_ending.get(parts[start:]):
                # The `1.jpg` of another class or split is not the one that is meant.
                return [] if start and parts[start - 1] in self._folder_names and self._differs(parts, start) else found
        return []

    def _differs(self, parts: tuple[str, ...], start: int) -> bool:
        """Whether the images that end in `parts[start:]` have a folder of another name above that ending."""
        return all(len(self._parts(path)) > len(parts) - start for path in self._by_ending[parts[start:]])

    def find(self, written: str, beside: str, split: str | None = None) -> list[str]:
        """The images that a name may mean. `beside` is the folder of the file that has it, and `split` its split."""
        written = written.replace("\\", "/")
        for base in dict.fromkeys((beside, *self.places)):
            if "\0" not in written and os.path.isfile(path := os.path.join(base, written)):
                return [os.path.normpath(path)]
        # The URL of an upload, of a bucket or of Label Studio's local storage.
        url = urllib.parse.unquote(written.partition("?d=")[2] or written.partition("?")[0])
        for text in dict.fromkeys((written, url, _UPLOAD_PREFIX.sub("", url.rpartition("/")[2]))):
            found = self._ending_in(text)
            if has_image_suffix(text):
                found = [path for path in found if folders.suffix(path) == folders.suffix(text)]
            if found:
                return self._likeliest(found, text.rpartition("/")[2], beside, split)
            if "/" in text and not _UPLOAD_PREFIX.match(url.rpartition("/")[2]) and text == url:
                break
        return []

    def _likeliest(self, found: list[str], name: str, beside: str, split: str | None) -> list[str]:
        found = _narrowed(found, lambda path: not _MASK_WORDS & set(words("/".join(self._parts(path)[:-1]))))
        found = _narrowed(found, lambda path: path.startswith(os.path.join(beside, "")))
        found = _narrowed(found, lambda path: self.split_of(path) == (split or "train"))
        return _narrowed(found, lambda path: name in (own := self._parts(path)[-1], os.path.splitext(own)[0]))
