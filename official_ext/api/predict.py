"""`predict`, and a loaded model for Python. TensorFlow loads only for a run or a SavedModel."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from official_ext.common import display, files, plugins, safe_yaml
from official_ext.common.arguments import Overrides, Paths, as_list
from official_ext.common.errors import UserError
from official_ext.common.logs import log, quietly
from official_ext.data.images import decoding, rasters
from official_ext.data.source import Problem
from official_ext.inference import frame_folders, predict_files, predictor, scenes, video
from official_ext.inference import inputs as input_files
from official_ext.inference.output_folder import OutputFolder
from official_ext.inference.predictor import Predictor
from official_ext.inference.prelabels import DataSet, require_outside_data
from official_ext.inference.tracking import lines, tracker
from official_ext.inference.tracking.results import CVAT, TrackedResults
from official_ext.inference.writers import Results
from official_ext.serving import formats, threshold


@dataclasses.dataclass(frozen=True)
class PredictResult(display.Shown):
    """`count` files were predicted into the folder `output`. `problems` names the inputs that were not.

    Attributes:
        frames: How many frames of videos and animations were predicted.
        least_certain: With `labels`, the first ten images to label, by their paths in `output`.
        tracks: With `track`, how many objects were followed.
        crossings: For each `line`, how many crossed it, by direction and then by class.
    """

    output: str
    count: int
    problems: list[Problem]
    frames: int = 0
    least_certain: Sequence[str] = ()
    tracks: int = 0
    crossings: Sequence[tracker.Counts] = ()

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        frames = f", frames={self.frames}" * bool(self.frames)
        tracks = f", tracks={self.tracks}" * bool(self.tracks)
        return f"PredictResult({self.output!r}, count={self.count}{frames}{tracks}, {len(self.problems)} problems)"

    def picture(self) -> display.Picture:
        """The first few overlays in the folder, or the images to label first."""
        if self.least_certain:
            return display.sheet([(Path(name).stem, Path(self.output, name)) for name in self.least_certain])
        found = sorted(Path(self.output).rglob(f"*{input_files.OVERLAY}.jpg"))
        return display.sheet([(path.stem.removesuffix(input_files.OVERLAY), path) for path in found])


def _from_export(
    folder: Path, name: object, checkpoint: str | int | None, imports: Paths, file: str | None = None
) -> Predictor | None:
    """`file` is what the user named within the folder: the model's own file stands for its export."""
    metadata = predictor.export_metadata(folder)
    if metadata is None or file not in (None, metadata.get("file")):
        return None
    if checkpoint is not None:
        raise UserError(f"--checkpoint: {name} is an export, which holds one model. Give the run instead.")
    plugins.load(as_list(imports))
    log.info("Using the %s export in %s", metadata["export_format"], name)
    return predictor.from_export(folder, metadata)


def _load(location: str, checkpoint: str | int | None, imports: Paths, layers: Sequence[Overrides]) -> Predictor:
    path = Path(location).expanduser()
    if model := _from_export(path, location, checkpoint, imports):
        return model
    is_part = path.exists() and not (path / formats.PARAMS).exists()
    if is_part and (model := _from_export(path.parent, location, checkpoint, imports, path.name)):
        return model

    from official_ext.inference import overrides
    from official_ext.serving import graph
    from official_ext.tasks import catalog
    from official_ext.training import remote, run_directory

    if not (path.is_dir() or files.is_remote(location) or location == run_directory.LATEST):
        raise UserError(f"{location}: no run here, and no export. Give a folder that `train` or `export` wrote.")
    run = remote.open_run(os.path.expanduser(location))
    if model := _from_export(run.path, run, checkpoint, imports):
        return model
    catalog.register(as_list(imports))
    restored = overrides.load(run, checkpoint, layers)
    served = graph.of(restored)
    metadata = graph.describe(restored, served)
    predictor.require_preprocessing(metadata, run)
    log.info("Using %s", restored.describe())
    return Predictor(served.run, metadata, keras_model=restored.model)


def _with_overrides(model: Predictor, layers: Sequence[Overrides]) -> Predictor:
    from official_ext.inference import overrides

    return overrides.applied(model, layers)


@quietly()
def load_model(
    run_or_export: files.PathLike,
    *,
    checkpoint: str | int | None = None,
    params_override: Overrides | Sequence[Overrides] = (),
    imports: Paths = (),
    tile_size: int | None = None,
    min_score: float | str | None = None,
) -> Predictor:
    """A model to call with a path, a PIL image or an array. An export needs none of its task's code.

    Args:
        checkpoint: For a run: `best`, `last` or a step; by default the best, where there is one.
        params_override: For a run, the keys that need no retraining, such as `task.nms.iou_threshold`. For rasters
            that are stored unlike the training data: `task.bands`, `scale`, `offset`, `nodata`, `alpha`, `unit_tags`.
            For other images: `task.data.pixel_range` and `image_bands`.
        imports: What registers a run's task, or an export's format.
        tile_size: The side of the tiles that a photograph is cut into; by default the run's, if it has one.
        min_score: As on `predict`. With 0, a call gives every detection.
    """
    threshold.check(min_score, as_list(params_override))
    model = _load(os.fspath(run_or_export), checkpoint, imports, as_list(params_override)).in_tiles(tile_size)
    return (_with_overrides(model, as_list(params_override)) if params_override else model).at_threshold(min_score)


def _training_data(run_or_export: files.PathLike | Predictor) -> str | None:
    """The folder that a local run or export names as its data."""
    if (
        isinstance(run_or_export, Predictor)
        or not (params := Path(run_or_export, formats.PARAMS).expanduser()).is_file()
    ):
        return None
    value: Any = safe_yaml.read_mapping(params)
    for key in ("task", "data", "path"):
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, str) and os.path.isabs(value) else None


def _check_options(output: files.PathLike, inputs: Paths, tile_size: int | None, batch_size: int, stride: int) -> None:
    if tile_size is not None and not 1 <= tile_size <= scenes.MAX_TILE_SIZE:
        raise UserError(f"--tile_size: must be from 1 to {scenes.MAX_TILE_SIZE}, not {tile_size}.")
    if batch_size < 1:
        raise UserError(f"--batch_size: must be at least 1, not {batch_size}.")
    if stride < 1:
        raise UserError(f"--frame_stride: must be at least 1, not {stride}.")
    if remote := next(filter(files.is_remote, [output, *as_list(inputs)]), None):
        raise UserError(f"{remote}: `predict` reads and writes local files. Copy them here first.")


def _check_tracking(is_tracked: bool, frame_rate: float | None, labels: str | None) -> None:
    tracker.check_frame_rate(frame_rate)
    if is_tracked and labels not in (None, CVAT):
        raise UserError(f"--labels: only {CVAT} holds tracks. Use --labels={CVAT}, or leave out --track and --line.")
    if labels == CVAT and not is_tracked:
        raise UserError(f"--labels={CVAT} writes a video's tracks. Add --track, or for images use --labels=coco.")
    if frame_rate is not None and not is_tracked:
        raise UserError("--frame_rate is for tracking. Add --track, or leave it out.")


@quietly()
def predict(
    run_or_export: files.PathLike | Predictor,
    inputs: Paths,
    output: files.PathLike,
    *,
    min_score: float | str | None = None,
    tile_size: int | None = None,
    batch_size: int = 16,
    pictures: bool = True,
    checkpoint: str | int | None = None,
    params_override: Overrides | Sequence[Overrides] = (),
    imports: Paths = (),
    overwrite: bool = False,
    frame_stride: int = 1,
    labels: str | None = None,
    track: bool = False,
    line: lines.Lines | None = None,
    frame_rate: float | None = None,
) -> PredictResult:
    """Predicts files, folders and globs, and writes the results into the folder `output`.

    An input that cannot be read is logged and returned among the `problems`; the rest are done.

    Args:
        run_or_export: A run, an export of any format, or what `load_model` returned.
        min_score: Detections below it are left out, and binary masks and several labels an image are cut at it.
            By default it is the model's own: the threshold with the best F1 in validation.
        tile_size: The side of the tiles that images are cut into. By default it is the run's, or for rasters 512.
        pictures: Whether to draw each result over its image too.
        overwrite: Whether to replace files in `output` that `predict` did not write, or that changed since.
        frame_stride: Of a video or an animation, the frames 0, n, 2n and so on are predicted.
        labels: `coco`, `yolo`, `voc`, `dota`, `label_studio`, `deeplabcut` or a plug-in's: pre-labels to write.
            With `track`, `cvat`.
        track: Whether a detector's objects get ids that last through each video, or each folder of frames.
        line: `x1,y1,x2,y2` in pixels, or a list of such lines: tracks, and counts what crosses each.
        frame_rate: For tracking, the frames a second. By default it is a video's own, and 10 for a folder.
    """
    threshold.check(min_score, as_list(params_override))
    _check_options(output, inputs, tile_size, batch_size, frame_stride)
    counting_lines = lines.parse(line)
    _check_tracking(track := track or bool(counting_lines), frame_rate, labels)
    if not isinstance(run_or_export, Predictor):
        model = load_model(run_or_export, checkpoint=checkpoint, params_override=params_override, imports=imports)
    elif checkpoint is not None:
        raise UserError("checkpoint: this model is loaded already. Pass `checkpoint` to `load_model`.")
    else:
        model = _with_overrides(run_or_export, as_list(params_override)) if params_override else run_or_export
    model = model.in_tiles(tile_size, batch_size).at_threshold(min_score)
    cut = model.min_score_or_default
    if model.takes_threshold and min_score in (None, threshold.BEST):
        origin = "best threshold" if cut == model.metadata.get(threshold.KEY) else "threshold"
        log.info("Using the %s, %s. --min_score sets another.", origin, cut)
    folder, problems = Path(output).expanduser(), []
    if track:
        tracker.tracked_kinds(model)
    suffixes = rasters.SUFFIXES if model.takes_rasters else decoding.IMAGE_SUFFIXES | video.SUFFIXES
    sources, unmatched = input_files.find(as_list(inputs), suffixes, folder)
    sources = predict_files.with_clips_marked(model, sources)
    has_clips = track or any(source.is_clip for source in sources)
    target = OutputFolder(folder, overwrite)
    sources = input_files.beside_earlier(sources, target.manifest.inputs.values())
    if labels:
        require_outside_data(folder, _training_data(run_or_export), sources)
    writer: DataSet | Results
    if track:
        sources, no_videos = frame_folders.as_videos(model, sources, frame_rate, target.manifest.inputs.values())
        writer, unmatched = (
            TrackedResults(target, model, cut, pictures, counting_lines, labels == CVAT),
            unmatched + no_videos,
        )
    elif labels is not None:
        writer = DataSet(target, model, labels, cut, sources)
    else:
        writer = Results(target, model, cut, pictures, has_clips)
    predict_files.require_no_overwrite(writer, sources)
    if frame_stride != 1 and not has_clips:
        log.warning("--frame_stride has no effect: no input is a video or has several frames.")
    if tile_size and model.takes_rasters and not model.mask_kind:
        log.warning("--tile_size has no effect: this model takes each raster in one piece.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--output: the folder {folder} cannot be made ({error.strerror}). Name another.") from None

    def report(problem: Problem) -> None:
        problems.append(problem)
        log.error("%s", problem)

    for problem in unmatched:
        report(problem)
    with writer:
        counts = predict_files.predict_files(model, sources, writer, batch_size, tile_size, frame_stride, report)
    result = PredictResult(str(folder), counts.files, problems, counts.frames)
    if isinstance(writer, TrackedResults):
        return dataclasses.replace(result, tracks=writer.track_count, crossings=writer.counts)
    return dataclasses.replace(result, least_certain=writer.least_certain) if isinstance(writer, DataSet) else result
