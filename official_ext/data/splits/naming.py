"""Reads from a file's name what it was made from, by the habits of the tools that copy, augment and cut images."""

import re
from typing import NamedTuple

_IMAGE = "jpe?g|png|bmp|tiff?|webp|gif|heic"
_VIDEO = "mp4|mov|avi|mkv|webm|m4v|mpe?g|wmv|mts"
_CHANGES = (
    r"aug(?:ment(?:ed|ation)?)?|[hv]?flip(?:ped)?(?:[-_ ]?(?:lr|ud|h|v|horizontal|vertical))?|mirror(?:ed)?"
    r"|rot(?:ated?|ation)?|bright(?:er|ness|ened)?|darke(?:r|ned)|contrast|blur(?:red)?|nois[ey]|zoom(?:ed)?"
    r"|shear(?:ed)?|shifted|resized|scaled|cropped|edited|gr[ae]yscale|orig(?:inal)?|dup(?:licate)?"
    r"|copy|copie|copia|kopie|копия|副本|コピー"
)


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE)


def _patterns(*texts: str) -> tuple[re.Pattern[str], ...]:
    return tuple(map(_pattern, texts))


_EXTENSION = _pattern(rf"(?:[._](?:{_IMAGE}))+$|\.np[yz]$")
# What cameras, browsers and scripts call any picture.
_GENERIC = _pattern(
    r"(?:ima?ge?s?|pic(?:ture)?|photo|download|untitled|unnamed|screenshot|maxresdefault|frame|sample|\W|_)*"
)
_COUNTER = _pattern(r"(.+?)(?: ?\(\d{1,3}\)|[-_ ](?:\d{1,3}|[a-z]))")
_LAST_NUMBER = _pattern(r"(.*?)(?<!\d)(\d{1,15})(\D*)")

# Each gives the name of the original. The first are Roboflow's and Augmentor's.
_EXPORTS = _patterns(r"(.*)\.rf\.[0-9a-z]{6,}", r".*?_original_(.+)_[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_COPIES = _patterns(
    rf"(.+?)[-_ .]+\(?(?:{_CHANGES})(?:[-_ ]{{0,2}}\(?\d{{1,4}})?\)?",
    rf"(?:copy(?: \(\d+\))? of |aug(?:mented)?[-_]\d{{1,3}}[-_](?=\D)|(?:{_CHANGES})\d{{0,3}}[-_])(.+)",
)
# Each gives the name of the whole, and then the place in it.
_FRAMES = _patterns(
    rf"(.*[._-](?:{_VIDEO}))[-_#.]+(?:t[-=]|f|frame[-_]?)?(\d{{1,15}})",
    r"((?:.*[\W_\d])?)(?:frame|frm)[-_ ]?(\d{1,15})",
    r"(.*(?<![a-z])(?:video|vid|clip|seq(?:uence)?)[-_]?\d+)[-_]+(?:f|img)?[-_]?(\d{1,15})",
)
_PATCHES = _patterns(
    r"(.*?)(?:^|[-_])(?:r|row|y)[-_]?(\d{1,7})[-_]?(?:c|col|x)[-_]?(\d{1,7})(?:[-_][wh]\d+)*",
    r"(.*?)(?:^|[-_])(?:c|col|x)[-_]?(\d{1,7})[-_]?(?:r|row|y)[-_]?(\d{1,7})(?:[-_][wh]\d+)*",
    r"(.+?)__(?:[\d.]+__)?(\d{1,7})___(\d{1,7})",  # DOTA's kit
    r"(.*?)[-_]?(?<![a-z])(?:tile|patch|chip|slice|crop)[-_]?(\d{1,7})[-_](\d{1,7})",
    # After a plain word, as in `floor_tile_12`, this is only a class and a number.
    r"(.*\d.*?)[-_](?:tile|patch|chip|slice|crop)[-_]?(\d{1,7})",
)
_CORNERS = _pattern(r"(.+)_(\d{1,7})_(\d{1,7})_(\d{1,7})_(\d{1,7})")  # SAHI
_GRIDS = _patterns(r"(.+)[-_](\d{1,7})[-_](\d{1,7})")


class Part(NamedTuple):
    whole: str
    place: tuple[int, ...]


class Name(NamedTuple):
    """A file's name, without its extension.

    Attributes:
        exported: The name without the marks of a tool that exports augmented copies; None if it has none.
        stem: The name without those, and without words such as `_flip` and ` - Copy`.
        is_changed: Whether it had such words.
    """

    folder: str
    exported: str | None
    stem: str
    is_changed: bool

    def frame(self) -> Part | None:
        """The video and the frame's number."""
        return self._part(_FRAMES)

    def patch(self) -> Part | None:
        """The scene and the patch's place."""
        return self._part(_PATCHES)

    def grid_cell(self) -> Part | None:
        """As `patch`, where only trailing numbers suggest it."""
        if found := _CORNERS.fullmatch(self.stem):
            left, top, right, bottom = map(int, found.groups()[1:])
            if min(right - left, bottom - top) >= 32:
                return Part(found[1], (left, top))
        return self._part(_GRIDS)

    def numbered(self) -> Part | None:
        """The name round its last number, and that number."""
        found = _LAST_NUMBER.fullmatch(self.stem)
        return Part(f"{found[1]}*{found[3]}", (int(found[2]),)) if found else None

    def without_counter(self) -> str:
        """The stem without an ending such as ` (1)` or `_2`, which marks a copy as often as another picture."""
        found = _COUNTER.fullmatch(self.stem)
        return found[1] if found else self.stem

    def _part(self, patterns: tuple[re.Pattern[str], ...]) -> Part | None:
        found = _first_match(patterns, self.stem)
        return Part(found[1].rstrip("-_ ."), tuple(map(int, found.groups()[1:]))) if found else None


def _first_match(patterns: tuple[re.Pattern[str], ...], text: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.fullmatch(text) for pattern in patterns)), None)


def _stripped(patterns: tuple[re.Pattern[str], ...], stem: str) -> str:
    while found := _first_match(patterns, stem):
        stem = _EXTENSION.sub("", found[1])
    return stem


def parse(path: str) -> Name:
    folder, _, name = path.rpartition("/")
    exported = _stripped(_EXPORTS, name := _EXTENSION.sub("", name))
    stem = _stripped(_EXPORTS + _COPIES, exported)
    return Name(folder, None if exported == name else exported, stem, stem != exported)


def is_generic(stem: str) -> bool:
    """Whether unrelated pictures are likely to share the stem."""
    return bool(_GENERIC.fullmatch(stem))
