"""Runs a loaded model over many files. A bad one is named, and the rest are done."""

import collections
import concurrent.futures
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from official_ext.common import logs
from official_ext.common.errors import UserError
from official_ext.data.source import BadFileError, Problem
from official_ext.serving import scenes
from official_ext.serving.inputs import InputFile
from official_ext.serving.output_folder import OutputFolder
from official_ext.serving.predictor import Outputs, Predictor
from official_ext.serving.results import Results, file_names

_MOST_PIXELS_IN_A_BATCH = 1 << 21
_READ_AHEAD = 3

Loaded = tuple[InputFile, np.ndarray]


def is_scene(model: Predictor, source: InputFile) -> bool:
    """Whether the input becomes a GeoTIFF. One that cannot be used is reported in its turn."""
    try:
        return scenes.is_scene(model, source.path)
    except BadFileError:
        return False


def require_no_overwrite(model: Predictor, sources: Sequence[InputFile], folder: OutputFolder, pictures: bool) -> None:
    """Refuses, before any work, results that would replace an input or another file of the user's."""
    names = dict.fromkeys(
        name for source in sources for name in file_names(model, source.stem, pictures, is_scene(model, source))
    )
    # Some disks ignore case.
    place = folder.path.resolve()
    targets = {str(place / name).casefold() for name in names}
    for source in sources:
        path = Path(source.path)
        if targets & {str(each).casefold() for each in (path.resolve(), path.parent.resolve() / path.name)}:
            raise UserError(f"--output: a result could overwrite the input {source.path}. Choose another folder.")
    folder.require_free(names)


def _load(model: Predictor, source: InputFile) -> np.ndarray | Problem | None:
    """None stands for a scene, which is read tile by tile."""
    try:
        return None if scenes.is_scene(model, source.path) else model.read(source.path)
    except BadFileError as error:
        return error.problem


def _read_ahead(
    model: Predictor, sources: Sequence[InputFile]
) -> Iterator[tuple[InputFile, np.ndarray | Problem | None]]:
    with concurrent.futures.ThreadPoolExecutor(_READ_AHEAD) as pool:
        waiting = collections.deque(pool.submit(_load, model, source) for source in sources[:_READ_AHEAD])
        for place, source in enumerate(sources):
            if place + _READ_AHEAD < len(sources):
                waiting.append(pool.submit(_load, model, sources[place + _READ_AHEAD]))
            yield source, waiting.popleft().result()


def _batches(images: Iterable[Loaded], size: int) -> Iterator[list[Loaded]]:
    batch: list[Loaded] = []
    for loaded in images:
        batch.append(loaded)
        if len(batch) == size or sum(image[..., 0].size for _, image in batch) >= _MOST_PIXELS_IN_A_BATCH:
            yield batch
            batch = []
    if batch:
        yield batch


def _run(model: Predictor, images: list[np.ndarray]) -> list[Outputs]:
    """Images of one size go through the model together; the outputs keep the images' order."""
    places = collections.defaultdict(list)
    for place, image in enumerate(images):
        places[image.shape].append(place)
    outputs: dict[int, Outputs] = {}
    for group in places.values():
        outputs.update(zip(group, model.run_in_bounded_memory([images[place] for place in group]), strict=True))
    return [outputs[place] for place in range(len(images))]


def predict_files(
    model: Predictor,
    sources: Sequence[InputFile],
    results: Results,
    batch_size: int,
    tile_size: int | None,
    report: Callable[[Problem], None],
) -> int:
    """Returns how many files were predicted. `report` gets each of the others."""
    failures = 0

    def as_scene(source: InputFile) -> Problem | None:
        try:
            preview = scenes.predict_scene(model, source.path, results.folder, f"{source.stem}.tif", tile_size)
        except BadFileError as error:
            return Problem(source.path, error.problem.message)
        results.draw(source, preview.bands, preview.overlay)
        return None

    def pictures() -> Iterator[Loaded]:
        nonlocal failures
        for source, loaded in _read_ahead(model, sources):
            if isinstance(loaded, np.ndarray):
                yield source, loaded
                continue
            if problem := loaded or as_scene(source):
                failures += 1
                report(problem)
            bar.update()

    with logs.progress_bar("Predicting", "file", len(sources)) as bar:
        for batch in _batches(pictures(), batch_size):
            for (source, image), outputs in zip(batch, _run(model, [image for _, image in batch]), strict=True):
                results.add(source, image, outputs)
                bar.update()
    return len(sources) - failures
