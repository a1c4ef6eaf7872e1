"""The task: it takes its keypoints from the data, and scores them by OKS and in pixels."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tf_keras
from official.core import task_factory

from official_ext import kinds
from official_ext.common.errors import UserError, suggest
from official_ext.config import Config, ExperimentConfig, auto, length, section, setting
from official_ext.data.augment import mirror_names
from official_ext.data.dataset import request_for
from official_ext.data.examples import Examples
from official_ext.data.readers.parsers import skeletons
from official_ext.evaluation import intervals
from official_ext.kinds import box_geometry, keypoints
from official_ext.kinds.boxes import matching
from official_ext.tasks import Chosen, Example
from official_ext.tasks.detection.config import DetectionTaskConfig
from official_ext.tasks.detection.task import DetectionTask
from official_ext.tasks.keypoints.branch import NAMES, KeypointBranch

_BLOCK, _ERROR = "task.keypoints", "keypoint_error"
FROM_DATA = tuple(f"{_BLOCK}.{name}" for name in ("names", "mirror_pairs", "skeleton", "sigmas"))
# Low, since a box that is drawn around the labelled points changes much with those that are hidden.
_LEAST_IOU = 0.25


@dataclasses.dataclass
class KeypointsConfig(Config):
    """The points of each object. A new run takes the first four keys from its data, unless you set them."""

    names: list[str] = setting([], "The points, in the order of the outputs. They may be a part of the data's.")
    mirror_pairs: list[list[str]] | None = setting(
        None, "Pairs of names that change places in a flip. With null they are unknown, and flips are left out."
    )
    skeleton: list[list[str]] = setting([], "Pairs of names that pictures join with a line.")
    sigmas: list[float] = setting(
        [kinds.Points.sigma], "How lenient OKS is: one value, or one for each point.", minimum=1e-4, maximum=1
    )
    filters: int = setting(64, "Filters of the branch that predicts them.", minimum=1)

    def _set(self, name: str, value: Any) -> None:
        if name in ("mirror_pairs", "skeleton"):  # Model Garden's setter takes no list of lists.
            self.__dict__[name] = value
        else:
            super()._set(name, value)


@dataclasses.dataclass
class KeypointTaskConfig(DetectionTaskConfig):
    """Detection of objects with their keypoints."""

    keypoints: KeypointsConfig = section(KeypointsConfig)


def _settings_from(found: skeletons.Skeleton, given: Sequence[str]) -> dict[str, Any]:
    """The block's values for data with those points, under the `given` names if there are any."""
    names = list(given or found.names)
    try:
        places = keypoints.places_among(found.names, names)
    except ValueError as error:
        raise UserError(f"The data cannot be used: {error}.") from None
    renamed = {own: names[place] for own, place in zip(found.names, places, strict=True) if place >= 0}

    def kept(pairs: skeletons.Pairs) -> list[list[str]]:
        return [[renamed[one], renamed[other]] for one, other in pairs if one in renamed and other in renamed]

    by_name = mirror_names.keypoint_pairs(names)
    pairs = None if by_name is None else [[names[one], names[other]] for one, other in by_name]
    # Tools write a table that swaps nothing wherever nobody has filled it in.
    if found.mirror_pairs or (found.mirror_pairs is not None and not mirror_names.mirror_pairs(names).indices):
        is_split = any((one in renamed) != (other in renamed) for one, other in found.mirror_pairs)
        pairs = None if is_split else kept(found.mirror_pairs) or pairs or []
    sigmas = {renamed[name]: sigma for name, sigma in found.sigmas.items() if name in renamed}
    return {
        "names": names,
        "mirror_pairs": pairs,
        "skeleton": kept(found.edges),
        "sigmas": [sigmas.get(name, kinds.Points.sigma) for name in names] if sigmas else [kinds.Points.sigma],
    }


def _field(settings: dict[str, Any]) -> kinds.Keypoints:
    names, sigmas = settings["names"], settings["sigmas"]
    skeletons.named(names, f"{_BLOCK}.names")

    def indices(key: str) -> list[list[int]]:
        for pair in settings[key] or ():
            if len(pair) != 2:
                raise UserError(f"{_BLOCK}.{key}: give pairs of names, such as [[left_eye, right_eye]], not {pair}.")
            if unknown := [name for name in pair if name not in names]:
                raise UserError(f"{_BLOCK}.{key}: there is no keypoint '{unknown[0]}'. {suggest(unknown[0], names)}")
        return [[names.index(name) for name in pair] for pair in settings[key] or ()]

    if not names:  # Checking the data says why.
        return kinds.Keypoints()
    if len(sigmas) not in (1, len(names)):
        raise UserError(f"{_BLOCK}.sigmas: give one value, or one for each of the {len(names)} keypoints.")
    return kinds.Keypoints(
        names=names,
        mirror_pairs=indices("mirror_pairs"),
        skeleton=indices("skeleton"),
        sigma=sigmas[0] if len(sigmas) == 1 else sigmas,
        can_mirror=settings["mirror_pairs"] is not None,
    )


def pixel_errors(example: Example, prediction: Example, field: kinds.Keypoints) -> np.ndarray:
    """[2, points]: the summed distances of the labelled points from those predicted, and their numbers.

    The best detection takes the free object of its class that it overlaps most, then the next does, and so on.
    """
    found, truth = matching.detections(prediction, further=[field]), matching.labelled(example, [field])
    found, truth = found[np.argsort(-found["scores"], kind="stable")], truth[~truth.is_crowd]
    ious = box_geometry.iou(found["boxes"], truth["boxes"]) * (found["classes"][:, None] == truth["classes"])
    sums = np.zeros((2, len(field.names)))
    for row in np.flatnonzero((ious >= _LEAST_IOU).any(axis=1)):
        if ious[row, column := ious[row].argmax()] >= _LEAST_IOU:
            ious[:, column] = 0
            gaps = (found[field.name][row, :, :2] - truth[field.name][column, :, :2]) * example["image"].shape[:2]
            distances = np.linalg.norm(gaps, axis=1)
            sums += [np.nan_to_num(distances), np.isfinite(distances)]
    return sums


@task_factory.register_task_cls(KeypointTaskConfig)
class KeypointTask(DetectionTask):
    best_metric = "keypoint_AP"
    label_kinds = output_kinds = (kinds.Boxes(fields=[kinds.Keypoints()]),)

    def __init__(self, params: KeypointTaskConfig, *args: Any, **kwargs: Any) -> None:
        self._task_config = params  # The kinds depend on the data, which is listed before there are any.
        self._settings = self._with_those_of_the_data(params.keypoints.as_dict())
        self._keypoints = field = _field(self._settings)
        self.label_kinds = self.output_kinds = (kinds.Boxes(fields=[field]),)
        cells = [side // min(params.model.strides, default=1) for side in params.model.input_size[:2]]
        self.branches = (KeypointBranch(field, 3 * len(field.names), params.keypoints.filters, cells=cells),)
        super().__init__(params, *args, **kwargs)

    def _with_those_of_the_data(self, given: dict[str, Any]) -> dict[str, Any]:
        pending = [key.rpartition(".")[2] for key in FROM_DATA if key in self.task_config.auto.keys]
        pending += [] if given["names"] else ["names"]
        request = request_for(self.task_config)
        if not (pending and (request.location or request.splits)):
            return given
        found = skeletons.Skeleton.from_rule(self.read_data(request).rules.get(skeletons.RULE, {}))
        own = _settings_from(found, given["names"])
        return given | {name: own[name] for name in pending}

    def choose_settings(self, config: ExperimentConfig) -> dict[str, Chosen]:
        values = {key: self._settings[key.rpartition(".")[2]] for key in FROM_DATA if key in auto.pending(config)}
        reasons = {FROM_DATA[0]: "the data has these", FROM_DATA[1]: "a flip turns each into the other"}
        chosen = {key: Chosen(value, reasons.get(key, "") if value else "") for key, value in values.items()}
        rest = [key for key in config.task.auto.keys if key not in values]
        return chosen | super().choose_settings(length.with_settings(config, {**values, auto.KEYS: rest}))

    def fit(self, examples: Examples) -> dict[str, Any]:
        return super().fit(examples) | {NAMES: list(self._keypoints.names)}

    def build_model(self) -> tf_keras.Model:
        if not self._keypoints.names:
            raise UserError(f"The data names no keypoints. Give it some, or list them in {_BLOCK}.names.")
        return super().build_model()

    def measure(self, example: Example, prediction: Example) -> dict[str, Any]:
        return super().measure(example, prediction) | {_ERROR: [pixel_errors(example, prediction, self._keypoints)]}

    def summarize(self, sums: dict[str, Any]) -> dict[str, Any]:
        by_point = np.sum(sums[_ERROR], axis=0)
        names = [_ERROR, *(f"{_ERROR}/{name}" for name in self._keypoints.names)]
        pairs = zip(names, [by_point.sum(axis=1), *by_point.T], strict=True)
        return super().summarize(sums) | {
            name: float(total / count) if count else None for name, (total, count) in pairs
        }

    def resample(self, sums: dict[str, Any], draws: intervals.Resamples) -> intervals.Resampled:
        totals, counts = draws.totals(np.sum(sums[_ERROR], axis=2)).T
        return super().resample(sums, draws) | {_ERROR: totals / counts}
