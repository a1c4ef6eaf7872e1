"""Runs a loaded model over many files. A bad one is named, and the rest are done."""

import collections
import concurrent.futures
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from official_ext.common import logs
from official_ext.common.errors import UserError
from official_ext.data import resizing
from official_ext.data.source import BadFileError, Problem
from official_ext.serving import scenes
from official_ext.serving.inputs import OVERLAY, InputFile
from official_ext.serving.predictor import Outputs, Predictor
from official_ext.serving.results import Results

# Logits at the size of a large photograph would take gigabytes, for detail that the network never saw.
MOST_LOGITS = 1 << 27
_MOST_PIXELS_IN_A_BATCH = 1 << 21
_READ_AHEAD = 3

Loaded = tuple[InputFile, np.ndarray]


def require_no_overwrite(model: Predictor, sources: Sequence[InputFile], folder: Path) -> None:
    endings = [f"{OVERLAY}.jpg", *((".png", ".tif") if "mask" in model.metadata["outputs"] else ())]
    folder = folder.resolve()
    # Some disks ignore case.
    targets = {str(folder / f"{source.stem}{ending}").casefold() for source in sources for ending in endings}
    for source in sources:
        if str(Path(source.path).resolve()).casefold() in targets:
            raise UserError(f"--output: a result could overwrite the input {source.path}. Choose another folder.")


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


def _run_one_size(model: Predictor, images: list[np.ndarray]) -> list[Outputs]:
    size = images[0].shape[:2]
    excess = size[0] * size[1] * len(model.classes) / MOST_LOGITS
    network_size = model.metadata["network_input_size"]
    if excess <= 1 or not network_size or "mask" not in model.metadata["outputs"]:
        return model.run(images)
    smaller = [
        min(side, max(int(side / math.sqrt(excess)), least)) for side, least in zip(size, network_size, strict=True)
    ]
    masks = (model.run([resizing.resize_image(image, smaller)])[0]["mask"] for image in images)
    return [{"mask": resizing.resize_mask(mask, size)} for mask in masks]


def _run(model: Predictor, images: list[np.ndarray]) -> list[Outputs]:
    """Images of one size go through the model together; the outputs keep the images' order."""
    places = collections.defaultdict(list)
    for place, image in enumerate(images):
        places[image.shape].append(place)
    outputs: dict[int, Outputs] = {}
    for group in places.values():
        outputs.update(zip(group, _run_one_size(model, [images[place] for place in group]), strict=True))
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
            preview = scenes.predict_scene(model, source.path, results.folder / f"{source.stem}.tif", tile_size)
        except BadFileError as error:
            return Problem(source.path, error.problem.message)
        results.draw(source, preview.bands, {"mask": preview.mask})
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
