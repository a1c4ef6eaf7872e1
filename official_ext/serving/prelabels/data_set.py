"""Gathers predictions into a data set, whose lists have the least certain images first."""

import csv
import dataclasses
import itertools
import json
import os
import re
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.data.formats import class_names, folders
from official_ext.data.source import BadFileError
from official_ext.kinds import outputs as output_kinds
from official_ext.serving.frames import Frame, frame_name
from official_ext.serving.inputs import InputFile
from official_ext.serving.output_folder import OutputFolder
from official_ext.serving.predictor import Outputs, Predictor
from official_ext.serving.prelabels import formats, pictures
from official_ext.serving.prelabels.layout import Entry, Picture
from official_ext.serving.results import as_text
from official_ext.serving.sink import Sink

RANKING = "uncertainty.csv"
_MOST_NAMED = 10
_LABEL_SUFFIXES = (".txt", ".xml", ".png")
# Readers take a text file of such a name for the list of classes.
_RESERVED_STEMS = ("classes", "class_names")
_FRAME_ENDING = re.compile(r"_\d{6,}$")


def _key(stem: str) -> str:
    return folders.normal(stem).casefold()  # Some disks ignore case.


def _stems(sources: Sequence[InputFile]) -> dict[str, str]:
    """By path, stems that a list can hold on a line, and that no other input's frames have."""
    clips = {_key(source.stem) for source in sources if source.is_clip}
    taken, found = {*_RESERVED_STEMS, *(_key(source.stem) for source in sources)}, {}
    for source in sources:
        stem = "".join(letter if letter.isprintable() else "_" for letter in source.stem)
        stem = re.sub(r'\\|"|^[ #~]| $', "_", stem)
        is_like_a_frame = _FRAME_ENDING.search(stem) and _key(_FRAME_ENDING.sub("", stem)) in clips
        if stem != source.stem or is_like_a_frame or _key(stem) in _RESERVED_STEMS:
            stem = next(new for number in itertools.count(2) if _key(new := f"{stem}-{number}") not in taken)
            taken.add(_key(stem))
        found[source.path] = stem
    return found


class DataSet(Sink):
    """Each image's files are written as it comes. The rest waits in a temporary database, to be sorted.

    Attributes:
        least_certain: The first few images of the ranking, once the block has ended.
    """

    def __init__(
        self, folder: OutputFolder, model: Predictor, name: str, min_score: float, sources: Sequence[InputFile]
    ) -> None:
        super().__init__()
        classes = class_names.checked(model.classes, "--labels")
        if odd := next((each for each in classes if not each.isprintable()), None):
            raise UserError(f"--labels: no format can hold the class name {odd!r}. Rename it in metadata.json.")
        self._kind, layout = formats.choose(name, model, classes)
        self.folder, self._min_score, self._stems = folder, min_score, _stems(sources)
        self._layout = layout(folder, classes, model.metadata.get("class_ids"))
        self._rows = sqlite3.connect("")
        self._rows.execute("CREATE TABLE images (uncertainty REAL, place TEXT, kept TEXT)")
        self._rows.execute("CREATE INDEX ranking ON images (uncertainty DESC)")
        self._added: set[InputFile] = set()
        self.least_certain: list[str] = []
        self.push(self._finish)

    def _files_of(self, sources: Sequence[InputFile]) -> Iterator[str]:
        """What the folder holds under these inputs' stems, at any depth: a user may have moved an image."""
        stills, clips = ({_key(self._stems[s.path]) for s in sources if s.is_clip == flag} for flag in (False, True))
        for subfolder, suffixes in zip(
            self._layout.subfolders, (folders.IMAGE_SUFFIXES, _LABEL_SUFFIXES), strict=False
        ):
            for name in self.folder.files_in(subfolder):
                stem, suffix = os.path.splitext(_key(os.path.basename(name)))
                is_a_frame = _FRAME_ENDING.search(stem) and _FRAME_ENDING.sub("", stem) in clips
                if suffix in suffixes and (stem in stills or is_a_frame):
                    yield name

    def file_names(self, sources: Sequence[InputFile]) -> Iterator[str]:
        yield from (*self._layout.lists, RANKING, *self._files_of(sources))
        # One name in each subfolder has it seen that none is a link or a file.
        yield from (f"{subfolder}/{self._stems[sources[0].path]}.png" for subfolder in self._layout.subfolders)

    def add(self, source: InputFile, image: np.ndarray, outputs: Outputs, frame: Frame | None = None) -> None:
        output_kinds.checked(outputs, [self._kind])
        annotation = self._kind.annotate(outputs, self._min_score)
        stem = self._stems[source.path] + (f"_{frame_name(frame.number)}" if frame else "")
        suffix, content = pictures.encoded(image) if frame else pictures.copy_of(source.path, image)
        picture = Picture(f"{self._layout.image_folder(annotation)}/{stem}{suffix}", stem, *image.shape[:2])
        try:
            kept = self._layout.add(picture, annotation)
        except ValueError as error:
            raise BadFileError(source.path, f"{error}.") from None
        self.folder.write(picture.path, content)
        place = json.dumps([dataclasses.astuple(picture), source.name, frame.number if frame else ""])
        row = (float(np.nan_to_num(annotation.uncertainty, nan=1)), place, json.dumps(kept))
        self._rows.execute("INSERT INTO images VALUES (?, ?, ?)", row)
        self._added.add(source)

    def _ranked(self) -> Iterator[tuple[Entry, list[Any]]]:
        """Each entry, with its input and frame."""
        for uncertainty, place, kept in self._rows.execute("SELECT * FROM images ORDER BY uncertainty DESC, rowid"):
            picture, *origin = json.loads(place)
            yield Entry(Picture(*picture), uncertainty, json.loads(kept)), origin

    def _write_ranking(self) -> int:
        count = 0
        with self.folder.writing_text(RANKING) as file:
            (table := csv.writer(file)).writerow(["file_name", "uncertainty", "input", "frame"])
            for count, (entry, (source, frame)) in enumerate(self._ranked(), 1):
                table.writerow([entry.picture.path, f"{entry.uncertainty:.6f}", as_text(source), frame])
                self.least_certain += [entry.picture.path] * (count <= _MOST_NAMED)
        return count

    def _finish(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None and self._added:
            self._layout.finish(lambda: (entry for entry, _ in self._ranked()))
            count = self._write_ranking()
            # Such as an image's copy in the folder of the class that an earlier model gave it.
            self.folder.remove_stale(self._files_of(list(self._added)))
            present = self.folder.files_in(self._layout.subfolders[0])
            if others := sum(folders.suffix(name) in folders.IMAGE_SUFFIXES for name in present) - count:
                log.warning(
                    "%s also holds %d earlier images, which no new list names. Give each batch its own --output.",
                    self.folder.path / self._layout.subfolders[0],
                    others,
                )
        self._rows.close()
