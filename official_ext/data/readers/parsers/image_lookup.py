"""Finds the image that a label file names, though an upload, a spreadsheet or another machine altered the name."""

import collections
import functools
import os
import re
import urllib.parse
from collections.abc import Callable, Sequence

from official_ext.data import folders
from official_ext.data.source import grouped

# Label Studio puts eight hexadecimal digits before the name of an upload.
UPLOAD_PREFIX = "[0-9a-f]{8}(?:-|__)"
_ANY_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}[-_]")
_MASK_WORDS = {"mask", "masks", "segmentation", "segmentations", "trimaps", "annotations", "gt", "thumbnails", "thumbs"}


def clean_path(written: object) -> str:
    return folders.normal(str(written).strip()).replace("\\", "/")


def loose_names(path: str) -> list[str]:
    """As `_loose`, with and without an upload's prefix."""
    name = _loose(urllib.parse.unquote(path))
    return [name, re.sub(f"^{UPLOAD_PREFIX}", "", name)]


def _loose(path: str) -> str:
    """A file's name, without what an upload or a table alters: its extension, case, blanks and brackets."""
    stem = folders.without_image_suffix(path.rpartition("/")[2].lower())
    return re.sub(r"[^-\w.]", "", stem.replace(" ", "_"))


class ImageFinder:
    """Finds the file that an annotation file's `file_name` means, in the first of some folders that holds it."""

    def __init__(self, places: Sequence[str]) -> None:
        self.places = list(dict.fromkeys(places))
        self._listed: dict[str, dict[str, str]] = {}

    def _listing(self, place: str) -> dict[str, str]:
        if place not in self._listed:
            paths = folders.list_images(place)
            exact = {folders.normal(path[len(place) + 1 :]).replace(os.sep, "/"): path for path in paths}
            self._listed[place] = {key.lower(): path for key, path in exact.items()} | exact
        return self._listed[place]

    def find(self, file_name: str) -> str | None:
        # A path from another machine, or a URL, is shortened from the left until it fits.
        for text in dict.fromkeys((file_name, urllib.parse.unquote(file_name))):
            parts = text.split("/")
            for rest in ("/".join(parts[start:]) for start in range(len(parts))):
                for listing in map(self._listing, self.places):
                    if path := listing.get(rest) or listing.get(rest.lower()):
                        return path
        return None

    @functools.cached_property
    def _by_loose_name(self) -> dict[str, list[str]]:
        return grouped((_loose(name), path) for name, path in self._listing(self.places[0]).items())

    def find_similar(self, file_name: str, split: str) -> list[str]:
        """The images of the likeliest folder, at any depth, whose names differ only as `_loose` allows."""
        paths = set(next(filter(None, map(self._by_loose_name.get, loose_names(file_name))), []))
        suffix = folders.suffix(file_name)
        if suffix in folders.IMAGE_SUFFIXES:
            paths = {path for path in paths if folders.suffix(path) == suffix}

        def is_of_this_split(path: str) -> bool:
            above = folders.above(path, self.places[0])
            return not split or all(split_of_folder(name) in (None, split) for name in above)

        return sorted(filter(is_of_this_split, paths))


def find_anywhere(root: str, file_names: Sequence[str], split: str) -> list[list[str]]:
    """Each name's images, in folders of any name. Of several, those in the folder that has the most of the names."""
    finder, found = ImageFinder([root]), []
    for name in file_names:
        paths = finder.find_similar(name, split)
        found.append([path for path in paths if folders.normal(path).endswith(f"/{name}")] or paths)
    counts = collections.Counter(os.path.dirname(path) for paths in found for path in paths)
    most = [max((counts[os.path.dirname(path)] for path in paths), default=0) for paths in found]
    return [[p for p in paths if counts[os.path.dirname(p)] == top] for paths, top in zip(found, most, strict=True)]


def split_of_folder(folder_name: str) -> str | None:
    return folders.split_of(re.sub(r"(?i)^(?:images|imgs)[-_ ]|[-_ ](?:images|imgs)$", "", folder_name))


def _key(name: str) -> str:
    """A spreadsheet drops a number's leading zeros, and an upload turns spaces into underscores."""
    stem = folders.without_image_suffix(name)
    return stem.lstrip("0") if stem.isdecimal() else stem.casefold().replace(" ", "_")


def _narrowed(paths: list[str], keep: Callable[[str], bool]) -> list[str]:
    return list(filter(keep, paths)) or paths if len(paths) > 1 else paths


class ImageIndex:
    """Finds the files that a row of a class listing may mean. They are listed only if a name is no plain path."""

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
        is_plain = [
            name for name in above if set(folders.words(name)) & {"images", "img", "imgs"} or folders.split_of(name)
        ]
        return next(filter(None, map(folders.split_in, is_plain)), None)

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
        for text in dict.fromkeys((written, url, _ANY_UPLOAD_PREFIX.sub("", url.rpartition("/")[2]))):
            found = self._ending_in(text)
            if folders.has_image_suffix(text):
                found = [path for path in found if folders.suffix(path) == folders.suffix(text)]
            if found:
                return self._likeliest(found, text.rpartition("/")[2], beside, split)
            if "/" in text and not _ANY_UPLOAD_PREFIX.match(url.rpartition("/")[2]) and text == url:
                break
        return []

    def _likeliest(self, found: list[str], name: str, beside: str, split: str | None) -> list[str]:
        found = _narrowed(found, lambda path: not _MASK_WORDS & set(folders.words("/".join(self._parts(path)[:-1]))))
        found = _narrowed(found, lambda path: path.startswith(os.path.join(beside, "")))
        found = _narrowed(found, lambda path: self.split_of(path) == (split or "train"))
        return _narrowed(found, lambda path: name in (own := self._parts(path)[-1], os.path.splitext(own)[0]))
