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


def _compiled(*patterns: str) -> tuple[re.Pattern[str], ...]:
    return tuple(re.compile(pattern, re.IGNORECASE) for pattern in patterns)


(_EXTENSION, _ROBOFLOW, _GENERIC, _COUNTER, _LAST_NUMBER) = _compiled(
    rf"(?:[._](?:{_IMAGE}))+$|\.np[yz]$",
    r"\.rf\.[0-9a-z]{6,}$",
    # What cameras, browsers and scripts call any picture.
    r"(?:ima?ge?s?|pic(?:ture)?|photo|download|untitled|unnamed|screenshot|maxresdefault|frame|sample|\W|_)*",
    r"(.+?)(?: ?\(\d{1,3}\)|[-_ ](?:\d{1,3}|[a-z]))",
    r"(.*?)(?<!\d)(\d{1,15})(\D*)",
)
# Each gives the name of the original.
_COPIES = _compiled(
    r".*?_original_(.+)_[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",  # Augmentor
    rf"(.+?)[-_ .]+\(?(?:{_CHANGES})(?:[-_ ]{{0,2}}\(?\d{{1,4}})?\)?",
    rf"(?:copy(?: \(\d+\))? of |aug(?:mented)?[-_]?\d{{1,3}}[-_](?=\D)|(?:{_CHANGES})\d{{0,3}}[-_])(.+)",
)
# Each gives the name of the whole, and then the place in it.
_FRAMES = _compiled(
    rf"(.*[._-](?:{_VIDEO}))[-_#.]+(?:t[-=]|f|frame[-_]?)?(\d{{1,15}})",
    r"((?:.*[\W_\d])?)(?:frame|frm)[-_ ]?(\d{1,15})",
    r"(.*(?<![a-z])(?:video|vid|clip|seq(?:uence)?)[-_]?\d+)[-_]+(?:f|img)?[-_]?(\d{1,15})",
)
_PATCHES = _compiled(
    r"(.*?)[-_](?:r|row|y)[-_]?(\d{1,7})[-_]?(?:c|col|x)[-_]?(\d{1,7})(?:[-_][wh]\d+)*",
    r"(.*?)[-_](?:c|col|x)[-_]?(\d{1,7})[-_]?(?:r|row|y)[-_]?(\d{1,7})(?:[-_][wh]\d+)*",
    r"(.+?)__(?:[\d.]+__)?(\d{1,7})___(\d{1,7})",  # DOTA's kit
    r"(.*?)[-_]?(?<![a-z])(?:tile|patch|chip|slice|crop)[-_]?(\d{1,7})[-_](\d{1,7})",
    # After a plain word, as in `floor_tile_12`, this is only a class and a number.
    r"(.*\d.*?)[-_](?:tile|patch|chip|slice|crop)[-_]?(\d{1,7})",
)
_GRIDS = _compiled(r"(.+?)(?:_\d+)?_(\d{1,7})_(\d{1,7})_\d+_\d+", r"(.+)[-_](\d{1,7})[-_](\d{1,7})")


class Part(NamedTuple):
    whole: str
    place: tuple[int, ...]


class Name(NamedTuple):
    """`stem` is that of the original, and `is_copy` says that a tool's marks were taken off it."""

    folder: str
    stem: str
    is_copy: bool

    @property
    def is_generic(self) -> bool:
        """Whether unrelated pictures are likely to share the stem."""
        return bool(_GENERIC.fullmatch(self.stem))

    @property
    def is_specific(self) -> bool:
        """Whether they are unlikely to."""
        return len(re.findall(r"\d", self.stem)) >= 4

    def frame(self) -> Part | None:
        """The video and the frame's number."""
        return self._part(_FRAMES)

    def patch(self) -> Part | None:
        """The scene and the patch's place."""
        return self._part(_PATCHES)

    def grid_cell(self) -> Part | None:
        """As `patch`, where only trailing numbers suggest it."""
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
        found = next(filter(None, (pattern.fullmatch(self.stem) for pattern in patterns)), None)
        return Part(found[1].rstrip("-_ ."), tuple(map(int, found.groups()[1:]))) if found else None


def parse(path: str) -> Name:
    folder, _, name = path.rpartition("/")
    stem, marks = _ROBOFLOW.subn("", _EXTENSION.sub("", name))
    while True:
        stem, more = _ROBOFLOW.subn("", _EXTENSION.sub("", stem))
        found = next(filter(None, (pattern.fullmatch(stem) for pattern in _COPIES)), None)
        if not found and not more:
            return Name(folder, stem, marks > 0)
        stem, marks = found[1] if found else stem, marks + 1
