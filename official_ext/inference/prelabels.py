"""`predict --labels`: predictions as a data set for a labelling tool, with the least certain images first."""

import contextlib
import csv
import dataclasses
import io
import itertools
import json
import os
import re
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from official_ext.common import display, manifest, safe_yaml
from official_ext.common.errors import UserError, suggest
from official_ext.common.logs import log
from official_ext.data import folders
from official_ext.data.images import decoding
from official_ext.data.readers import writers
from official_ext.data.readers.parsers import class_names, data_yaml
from official_ext.data.readers.writers import LabelWriter, Picture
from official_ext.data.source import BadFileError
from official_ext.inference.frames import Frame, frame_name
from official_ext.inference.inputs import FRAME_ENDING, InputFile, stem_key
from official_ext.inference.output_folder import OutputFolder, as_stored, as_text
from official_ext.inference.predictor import Outputs, Predictor
from official_ext.inference.writers import PredictionWriter
from official_ext.kinds import FieldKind, Kind
from official_ext.kinds import dispatch as output_kinds

RANKING = "uncertainty.csv"
_LABEL_SUFFIXES = (".txt", ".xml", ".png")
# Readers take a text file of such a name for the list of classes.
_RESERVED_STEMS = ("classes", "class_names")
# How far above a folder a data set's splits are looked for, as in images/val/day_2/batch.
_MOST_LEVELS = 4
_SCORED_SPLITS = ("validation", "test")
_PLAIN = {"JPEG": (".jpg", ".jpeg"), "MPO": (".jpg", ".jpeg"), "PNG": (".png",)}
_PLAIN_MODES = ("RGB", "L", "P", "1")
_LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".heic", ".heif", ".avif")
_PNG_DEPTH_BYTE = 24


def _stems(sources: Sequence[InputFile]) -> dict[str, str]:
    """By path, stems that a list can hold on a line, and that no other input's frames have."""
    clips = {stem_key(source.stem) for source in sources if source.is_clip}
    taken, found = {*_RESERVED_STEMS, *(stem_key(source.stem) for source in sources)}, {}
    for source in sources:
        stem = "".join(letter if letter.isprintable() else "_" for letter in source.stem)
        stem = re.sub(r'\\|"|^[ #~]| $', "_", stem)
        is_like_a_frame = FRAME_ENDING.search(stem) and stem_key(FRAME_ENDING.sub("", stem)) in clips
        if stem != source.stem or is_like_a_frame or stem_key(stem) in _RESERVED_STEMS:
            stem = next(new for number in itertools.count(2) if stem_key(new := f"{stem}-{number}") not in taken)
            taken.add(stem_key(stem))
        found[source.path] = stem
    return found


def _split_around(folder: Path) -> Path | None:
    """The split of a data set that the folder is, lies in, or would become."""
    for part in (folder, *folder.parents)[:_MOST_LEVELS]:
        if (own := folders.split_of(part.name)) and part.parent.is_dir() and os.access(part.parent, os.R_OK):
            for name, path in folders.subfolders(str(part.parent)).items():
                other = folders.split_of(name)
                is_a_pair = other not in (None, own) and "train" in (own, other)
                if is_a_pair and not Path(path, manifest.MANIFEST).exists() and any(folders.walk(path, None)):
                    return part
    return None


def _is_read_at_any_depth(place: Path, sources: Sequence[InputFile]) -> bool:
    """Whether it has images with their label files beside them, or nothing but class folders."""
    with contextlib.suppress(UserError):  # A folder that cannot be listed is no data set.
        labelled = {os.path.splitext(path)[0] for path in folders.files_in(str(place), (".xml", ".json", ".txt"))}
        if any(os.path.splitext(path)[0] in labelled for path in folders.files_in(str(place), folders.IMAGE_SUFFIXES)):
            return True
        inner = [path for path in folders.subfolders(str(place)).values() if not Path(path, manifest.MANIFEST).exists()]
        if len(inner) > 1 and all(folders.files_in(path, folders.IMAGE_SUFFIXES) for path in inner):
            # Folders of unlabelled inputs look the same.
            return not any(Path(source.path).resolve().is_relative_to(place) for source in sources)
    return False


def require_outside_data(folder: Path, training_data: str | None, sources: Sequence[InputFile] = ()) -> None:
    """Refuses a place where a data set's reader would take the pre-labels for labels, and score the model on them."""
    folder = folder.resolve()
    if split := _split_around(folder):
        where = f"the {folders.split_of(split.name)} split of the data set in {split.parent}"
    elif training_data and folder.is_relative_to(Path(training_data).resolve()):
        where = f"the model's training data, {training_data}"
    elif (parent := next(filter(Path.is_dir, folder.parents), None)) and _is_read_at_any_depth(parent, sources):
        where = f"the data set in {parent}"
    else:
        return
    raise UserError(
        f"--output: {folder} would be part of {where}, where predictions pass for true labels. Choose a folder"
        " outside it, and add the labels once they are corrected."
    )


class Encoded(NamedTuple):
    suffix: str
    content: bytes


def _encoded(pixels: np.ndarray, is_lossy: bool = False) -> Encoded:
    options = (
        {"format": "JPEG", "quality": 95, "subsampling": 0} if is_lossy else {"format": "PNG", "compress_level": 3}
    )
    Image.fromarray(pixels).save(content := io.BytesIO(), **options)  # type: ignore[arg-type]
    return Encoded(".jpg" if is_lossy else ".png", content.getvalue())


def _plain_suffixes(data: bytes) -> tuple[str, ...]:
    """Those of its format, if it is upright and opaque, with 8 bits. Tools differ on any other image."""
    try:
        with Image.open(io.BytesIO(data), formats=["JPEG", "PNG"]) as picture:
            is_deep = picture.format == "PNG" and data[_PNG_DEPTH_BYTE] > 8
            is_plain = picture.mode in _PLAIN_MODES and not (is_deep or picture.has_transparency_data)
            return _PLAIN[str(picture.format)] if is_plain and decoding.orientation_of(picture) == 1 else ()
    except OSError:
        return ()


def _copy_of(path: str, pixels: np.ndarray) -> Encoded:
    """The file's own bytes where that is safe, or else the `pixels` that it was read as."""
    data, suffix = decoding.read_bytes(path), folders.suffix(path)
    if usual := _plain_suffixes(data):
        return Encoded(os.path.splitext(path)[1] if suffix in usual else usual[0], data)
    return _encoded(pixels, suffix in _LOSSY_SUFFIXES)


def _fault(name: str, kind: Kind, classes: Sequence[str]) -> str | None:
    if not (writer := _fullest_writer(name, kind)):
        return f"cannot hold {kind.annotates}"
    bad = writer.bad_name(classes)
    return None if bad is None else f"cannot hold the class name '{bad}'"


def _held(writer: type[LabelWriter], kind: Kind) -> list[FieldKind]:
    return [field for field in kind.further_fields if isinstance(field, writer.field_kinds)]


def _fullest_writer(name: str, kind: Kind) -> type[LabelWriter] | None:
    """Of a format's writers for this kind, the one that holds the most of its further fields."""
    suited = [
        entry.part
        for form, entry in writers.WRITERS[name].items()
        if form.partition(" with ")[0] == kind.annotates
        if form == kind.annotates
        or all(any(isinstance(field, each) for field in kind.further_fields) for each in entry.part.field_kinds)
    ]
    return max(suited, key=lambda writer: len(_held(writer, kind)), default=None)


def _choose_writer(name: str, model: Predictor, classes: Sequence[str]) -> tuple[Kind, type[LabelWriter]]:
    """The kind of output that becomes the labels, and what writes it."""
    if name not in writers.WRITERS:
        raise UserError(f"--labels: '{name}' is not a format. {suggest(name, writers.WRITERS)}")
    if model.takes_rasters:
        raise UserError(
            "--labels: labelling tools take pictures, and this model takes rasters. Leave the flag out: its GeoTIFFs"
            " can be corrected in a GIS, and read as masks."
        )
    kind = next((kind for kind in model.expected_kinds if kind.annotates), None)
    if kind is None or kind.annotates is None or not classes:
        raise UserError("--labels: this model gives no boxes, masks or classes. Leave the flag out.")
    if fault := _fault(name, kind, classes):
        others = [f"--labels={other}" for other in sorted(writers.WRITERS) if not _fault(other, kind, classes)]
        fix = f"Use {' or '.join(others)}." if others else "Register a writer that can, and pass it with --import."
        raise UserError(f"--labels: {name} {fault}. {fix}")
    writer = _fullest_writer(name, kind)
    assert writer
    fields = [field.name for field in kind.further_fields if not isinstance(field, writer.field_kinds)]
    if rest := [*fields, *(type(other).__name__ for other in model.expected_kinds if other is not kind)]:
        log.warning("--labels holds the model's %s, and leaves out its %s.", kind.annotates, ", ".join(rest))
    return kind, writer


class DataSet(PredictionWriter):
    """Each image's files are written as it comes. The rest waits in a temporary database, to be sorted.

    Attributes:
        least_certain: The first few images of the ranking, once the block has ended.
    """

    def __init__(
        self, folder: OutputFolder, model: Predictor, name: str, min_score: float, sources: Sequence[InputFile]
    ) -> None:
        super().__init__(folder, model, min_score)
        classes = class_names.checked(model.classes, "--labels")
        if odd := next((each for each in classes if not each.isprintable()), None):
            raise UserError(f"--labels: no format can hold the class name {odd!r}. Rename it in metadata.json.")
        self._kind, writer = _choose_writer(name, model, classes)
        self._sources, self._stems = sources, _stems(sources)
        self._writer = writer(folder, classes, model.metadata.get("class_ids"))
        self._writer.fields = _held(writer, self._kind)
        # Images are added on the writing thread.
        self._rows = sqlite3.connect("", check_same_thread=False)
        self._rows.execute("CREATE TABLE images (uncertainty REAL, place TEXT, kept TEXT)")
        self._rows.execute("CREATE INDEX ranking ON images (uncertainty DESC)")
        self.least_certain: list[str] = []
        self.callback(self._rows.close)
        self._require_own_folder()
        self._require_same_form({as_stored(source.name) for source in sources})

    def _signs_of_a_data_set(self) -> Iterator[str]:
        """Images that are not ours, and files that make a validation or a test split."""
        top, written = self.folder.path, self.folder.manifest
        for path in map(Path, folders.walk(str(top), None) if top.is_dir() else ()):
            name, suffix = path.relative_to(top).as_posix(), folders.suffix(path.name)
            if suffix in data_yaml.SUFFIXES and not self.folder.is_ours(name):
                words = list(map(str, safe_yaml.read_mapping(path))) if path.parent == top else []
            elif written.has_name(name):
                continue
            elif suffix in folders.IMAGE_SUFFIXES:
                # Moving an image to another class's folder corrects its label.
                is_moved = path.is_relative_to(top / self._writer.subfolders[0])
                yield from [] if is_moved and written.has_content(manifest.digest_of(path)) else [name]
                continue
            else:
                words = re.split(r"[^A-Za-z]+", name)
            yield from [name] if any(folders.split_of(word) in _SCORED_SPLITS for word in words) else []

    def _require_own_folder(self) -> None:
        """Our lists and data.yaml would hide a data set's own splits, so not even --overwrite writes them there."""
        for subfolder in self._writer.subfolders:
            self.folder.require_plain_folders(f"{subfolder}/image")
        if found := list(itertools.islice(self._signs_of_a_data_set(), display.MOST_NAMED + 1)):
            listed = display.some_names(found, is_partial=True)
            raise UserError(
                f"--output: {self.folder.path} holds data of your own ({listed}). Pre-labels there"
                " would hide its splits, and pass for true labels. Choose a new folder, and add the labels to your"
                " data set once they are corrected."
            )

    def _earlier_rows(self) -> Iterator[dict[str, str]]:
        """The ranking in the folder, less the images that were taken away."""
        with self.folder.reading_own(RANKING) as lines:
            yield from (row for row in csv.DictReader(lines) if (self.folder.path / row["file_name"]).is_file())

    def _require_same_form(self, replaced: set[str]) -> None:
        """One data set has one format and one list of classes."""
        writer, staying = self._writer, [row for row in self._earlier_rows() if row["input"] not in replaced]
        is_alike = all((self.folder.path / name).exists() for name in writer.lists) and all(
            row["file_name"].startswith(f"{writer.subfolders[0]}/") for row in staying
        )
        # A list that the user has changed is refused in its turn, by name.
        if staying and not (is_alike and writer.earlier_classes() in ([], list(writer.classes))):
            names = list(dict.fromkeys(row["input"] for row in staying))
            raise UserError(
                f"--output: {self.folder.path} holds pre-labels in another format or with other classes, for"
                f" {display.some_names(names)}. Choose a new folder."
            )

    def _files_of(self, sources: Sequence[InputFile]) -> Iterator[str]:
        """What the folder holds under these inputs' stems, at any depth: a user may have moved an image."""
        stills, clips = (
            {stem_key(self._stems[s.path]) for s in sources if s.is_clip == flag} for flag in (False, True)
        )
        for subfolder, suffixes in zip(
            self._writer.subfolders, (folders.IMAGE_SUFFIXES, _LABEL_SUFFIXES), strict=False
        ):
            for name in self.folder.files_in(subfolder):
                stem, suffix = os.path.splitext(stem_key(os.path.basename(name)))
                is_a_frame = FRAME_ENDING.search(stem) and FRAME_ENDING.sub("", stem) in clips
                if suffix in suffixes and (stem in stills or is_a_frame):
                    yield name

    def file_names(self, sources: Sequence[InputFile]) -> Iterator[str]:
        yield from (*self._writer.lists, RANKING, *self._files_of(sources))
        # One name in each subfolder has it seen that none is a link or a file.
        yield from (f"{subfolder}/{self._stems[sources[0].path]}.png" for subfolder in self._writer.subfolders)

    def add(self, source: InputFile, image: np.ndarray, outputs: Outputs, frame: Frame | None = None) -> None:
        output_kinds.checked(outputs, [self._kind])
        annotation = self._kind.annotate(outputs, self.min_score)
        stem = self._stems[source.path] + (f"_{frame_name(frame.number)}" if frame else "")
        suffix, content = _encoded(image) if frame else _copy_of(source.path, image)
        picture = Picture(f"{self._writer.image_folder(annotation)}/{stem}{suffix}", stem, *image.shape[:2])
        try:
            kept = self._writer.add(picture, annotation)
        except ValueError as error:
            raise BadFileError(source.path, f"{error}.") from None
        self.note(source)
        self.folder.write(picture.path, content)
        entry = writers.Entry(picture, float(np.nan_to_num(annotation.uncertainty, nan=1)), kept)
        self._insert(entry, as_text(source.name), frame.number if frame else "")

    def _insert(self, entry: writers.Entry, source: str, frame: int | str) -> None:
        place = json.dumps([dataclasses.astuple(entry.picture), source, frame])
        self._rows.execute("INSERT INTO images VALUES (?, ?, ?)", (entry.uncertainty, place, json.dumps(entry.kept)))

    def _keep_earlier(self) -> None:
        """Adds the images of earlier commands, but for those that were predicted again."""
        replaced = set(map(as_stored, self.added))
        stems = {stem_key(entry.picture.stem) for entry, _ in self._ranked()}
        entry_of = self._writer.earlier()
        for row in self._earlier_rows():
            picture = Picture(row["file_name"], Path(row["file_name"]).stem, 0, 0)
            is_here = picture.path.startswith(f"{self._writer.subfolders[0]}/")
            is_replaced = row["input"] in replaced or stem_key(picture.stem) in stems
            if is_here and not is_replaced and (entry := entry_of(picture)):
                self._insert(entry._replace(uncertainty=float(row["uncertainty"])), row["input"], row["frame"])

    def _ranked(self) -> Iterator[tuple[writers.Entry, list[Any]]]:
        """Each entry, with its input and frame."""
        for uncertainty, place, kept in self._rows.execute("SELECT * FROM images ORDER BY uncertainty DESC, rowid"):
            picture, *origin = json.loads(place)
            yield writers.Entry(Picture(*picture), uncertainty, json.loads(kept)), origin

    def _write_ranking(self) -> int:
        count = 0
        with self.folder.writing_text(RANKING) as file:
            (table := csv.writer(file)).writerow(["file_name", "uncertainty", "input", "frame"])
            for count, (entry, (source, frame)) in enumerate(self._ranked(), 1):
                table.writerow([entry.picture.path, f"{entry.uncertainty:.6f}", source, frame])
                self.least_certain += [entry.picture.path] * (count <= display.MOST_NAMED)
        return count

    def finish(self) -> None:
        self._keep_earlier()
        self._writer.finish(lambda: (entry for entry, _ in self._ranked()))
        count = self._write_ranking()
        # Such as an image's copy in the folder of the class that an earlier model gave it.
        self.folder.remove_stale(self._files_of([source for source in self._sources if source.name in self.added]))
        every_list = {name for forms in writers.WRITERS.values() for each in forms.values() for name in each.part.lists}
        self.folder.remove_stale(filter(self.folder.is_ours, every_list))  # Those of an earlier format.
        present = self.folder.files_in(self._writer.subfolders[0])
        if others := sum(folders.suffix(name) in folders.IMAGE_SUFFIXES for name in present) - count:
            log.warning(
                "%s also holds %d earlier images, which no list names: they were moved, or their command was"
                " interrupted. Predict them again to list them.",
                self.folder.path / self._writer.subfolders[0],
                others,
            )
