"""Finds the images that an annotation file names."""

import collections
import functools
import os
import re
import urllib.parse
from collections.abc import Iterator, Sequence

from official_ext.data import folders
from official_ext.data.readers.parsers import file_pairs

# Label Studio puts eight hexadecimal digits before the name of an upload.
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(?:-|__)")


def loose_names(path: str) -> list[str]:
    """As `_loose`, with and without an upload's prefix."""
    name = _loose(urllib.parse.unquote(path))
    return [name, _UPLOAD_PREFIX.sub("", name)]


def _loose(path: str) -> str:
    """A file's name, without what an upload or a table alters: its extension, case, blanks and brackets."""
    name = path.rpartition("/")[2].lower()
    stem = os.path.splitext(name)[0] if folders.suffix(name) in folders.IMAGE_SUFFIXES else name
    return re.sub(r"[^-\w.]", "", stem.replace(" ", "_"))


class ImageFinder:
    """Finds the file that a `file_name` means in the first of some folders that holds it."""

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
    def _by_loose_name(self) -> dict[str, set[str]]:
        found = collections.defaultdict(set)
        for name, path in self._listing(self.places[0]).items():
            found[_loose(name)].add(path)
        return found

    def find_similar(self, file_name: str, split: str) -> list[str]:
        """The images of the likeliest folder, at any depth, whose names differ only as `_loose` allows."""
        paths = next(filter(None, map(self._by_loose_name.get, loose_names(file_name))), set())
        suffix = folders.suffix(file_name)
        if suffix in folders.IMAGE_SUFFIXES:
            paths = {path for path in paths if folders.suffix(path) == suffix}

        def is_of_this_split(path: str) -> bool:
            above = os.path.relpath(path, self.places[0]).split(os.sep)[:-1]
            return not split or all(_split_of(name) in (None, split) for name in above)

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


def _split_of(folder_name: str) -> str | None:
    return folders.split_of(re.sub(r"(?i)^(?:images|imgs)[-_ ]|[-_ ](?:images|imgs)$", "", folder_name))


def root_of(path: str) -> str:
    """The folder that holds an annotation file and its images."""
    here = os.path.dirname(path)
    is_apart = re.fullmatch(r"(?i)annotations?|labels?|jsons?", os.path.basename(here))
    return os.path.dirname(here) if is_apart else here


def image_folders(path: str, split: str) -> Iterator[str]:
    """Where a file's images may be, the likeliest first."""
    words = re.split(r"[-_. ]", os.path.basename(path).lower())
    for root in dict.fromkeys((os.path.dirname(path), root_of(path))):
        images = file_pairs.named_folder(root, (*file_pairs.IMAGE_FOLDERS, "data"))
        for parent in (images, root) if images else (root,):
            inside = folders.subfolders(parent)
            named = [folder for name, folder in inside.items() if name.lower() in words]
            yield from named or (folder for name, folder in inside.items() if _split_of(name) == split)
        yield from (images, root) if images else (root,)
