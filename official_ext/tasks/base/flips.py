"""Keeps flips and turns from changing what a label means: it swaps pairs of classes, or leaves the transform out."""

import functools
import inspect
from collections.abc import Collection, Sequence
from typing import Any

import threadpoolctl

from official_ext import kinds
from official_ext.common.logs import log
from official_ext.config import auto, keys
from official_ext.data.augment import flip_sensitivity, mirror_names
from official_ext.tasks.base.auto_settings import Chosen
from official_ext.tasks.base.feeding import KINDS_WITH_CLASSES, SWAPS, follows_swaps, swapped_pairs
from official_ext.tasks.base.task import Task

_ORBITS = {auto.FLIP_HORIZONTAL: flip_sensitivity.HORIZONTAL, auto.FLIP_VERTICAL: flip_sensitivity.VERTICAL}
_OFF = {auto.FLIP_HORIZONTAL: False, auto.FLIP_VERTICAL: False, auto.QUARTER_TURNS: False, auto.UPRIGHT_VIEWS: None}


def _setting(task: Task, key: str) -> Any:
    return keys.lookup(task.task_config, key.removeprefix("task."))


class _Chooser:
    """`pending` has the keys that the user left to the run."""

    def __init__(self, task: Task, kind: kinds.Kind, pending: Collection[str]) -> None:
        self._task, self._kind, self._pending = task, kind, pending
        self.chosen: dict[str, Chosen] = {}

    @functools.cached_property
    def _classes(self) -> list[str]:
        return self._task.dataset.classes

    @functools.cached_property
    def _by_name(self) -> list[mirror_names.Mirrored]:
        return [
            mirror_names.mirror_pairs(self._classes, each)
            for each in (mirror_names.LEFT_RIGHT, mirror_names.UP_DOWN, mirror_names.CLOCKWISE)
        ]

    @functools.cached_property
    def _measured(self) -> flip_sensitivity.Orientations:
        dataset = self._task.dataset
        groups = None if self._task.task_config.train_data.stream else dataset.groups("train").tolist()
        return flip_sensitivity.Orientations(dataset["train"], self._kind, groups)

    def _is_on(self, key: str) -> bool:
        return bool(self.chosen[key].value if key in self.chosen else _setting(self._task, key))

    def _named(self, indices: Sequence[int]) -> str:
        return " and ".join(f"'{self._classes[index]}'" if index >= 0 else "no label" for index in indices[:2])

    def _leave_out(self, key: str, reason: str | None) -> None:
        if reason and key in self._pending:
            self.chosen[key] = Chosen(_OFF[key], reason)
        elif reason:
            log.warning("%s is on as you set it, but may teach wrong labels: %s.", key, reason)

    def _by_measuring(self, orbit: flip_sensitivity.Orbit, leaving_out: Collection[int] = ()) -> str | None:
        if not (found := self._measured.mixed_up(orbit, leaving_out)):
            return None
        cue = "the side that they lie on" if found.cue == "position" else "the way that they face"
        return f"{self._named(found.classes)} differ in {cue} (AUC {found.auc:.2f} on held-out training images)"

    def _against_swapping(self, key: str, pairs: list[tuple[int, int]]) -> str | None:
        task = self._task
        follows = SWAPS[key] in self._pending and follows_swaps(
            task.label_kinds, inspect.getattr_static(task, "augment")
        )
        if not (follows and task.example_pipeline.swaps_labels):
            return f"{self._named(pairs[0])} would change places"
        for pair in pairs:
            if self._measured.unlike(_ORBITS[key], pair):
                return f"{self._named(pair)} name two sides, but do not look like each other's mirror images"
        return None

    def _choose_flip(self, key: str) -> None:
        if swapped_pairs(self._task.task_config, SWAPS[key], self._classes):
            return
        left_right, up_down, clockwise = self._by_name
        own, lone = left_right, [*clockwise.lone, *mirror_names.saying_mirrored(self._classes)]
        if key == auto.FLIP_VERTICAL:
            # Upside down, a left arrow stays one and a left hand does not. Nor is an upper lip then a lower one.
            own = up_down
            lone += [
                *left_right.indices,
                *mirror_names.saying_turned(self._classes),
                *up_down.indices * (key in self._pending),
            ]
        pairs = [*own.pairs, *clockwise.pairs]
        swapped = [index for pair in pairs for index in pair]
        lone += [*own.lone, *(index for index in swapped if swapped.count(index) > 1)]
        obstacle = self._against_swapping(key, pairs) if pairs and len(set(swapped)) == len(swapped) else None
        reason = f"a flip changes the meaning of {self._named(lone[:1])}" if lone else obstacle
        reason = reason or next(filter(None, (field.why_not_mirrored for field in self._kind.further_fields)), None)
        self._leave_out(key, reason or self._by_measuring(_ORBITS[key], swapped))
        if pairs and self._is_on(key) and not obstacle and len(set(swapped)) == len(swapped):
            value = [[self._classes[index] for index in pair] for pair in pairs]
            self.chosen[SWAPS[key]] = Chosen(value, "by their names, a flip turns each class into the other")

    def _against_turns(self) -> str | None:
        left_right, up_down, _ = self._by_name
        horizontal, vertical = (
            set(swapped_pairs(self._task.task_config, key, self._classes)) for key in SWAPS.values()
        )
        given = [index for pair in sorted(horizontal ^ vertical) for index in pair]
        if named := [*left_right.indices, *up_down.indices, *mirror_names.saying_turned(self._classes), *given]:
            return f"a turn changes the meaning of {self._named(named[:1])}"
        return self._by_measuring(flip_sensitivity.QUARTER_TURNS)

    def choose(self) -> dict[str, Chosen]:
        for key, swaps in SWAPS.items():
            if self._is_on(key):
                self._choose_flip(key)
            elif self._is_on(swaps) and not self._is_on(auto.QUARTER_TURNS):
                log.warning("%s has no effect while %s is false.", swaps, key)
        if all(map(self._is_on, SWAPS)) and not any(map(self._is_on, SWAPS.values())):
            # Both flips together make a half turn, which takes a 6 for a 9.
            self._leave_out(auto.FLIP_VERTICAL, self._by_measuring(flip_sensitivity.HALF_TURN))
        if self._is_on(auto.QUARTER_TURNS):
            # With one flip, turns make the other.
            dropped = [self.chosen[key].reason for key in SWAPS if key in self.chosen]
            brings_back = dropped[0] if dropped and any(map(self._is_on, SWAPS)) else None
            self._leave_out(auto.QUARTER_TURNS, self._against_turns() or brings_back)
        upright = _setting(self._task, auto.UPRIGHT_VIEWS)
        if upright and upright < self._task.task_config.feature_cache.views:
            self._leave_out(auto.UPRIGHT_VIEWS, self._against_turns())
        return self.chosen


def choose(task: Task, pending: Collection[str]) -> dict[str, Chosen]:
    """New values for those of the `pending` keys that would mix up classes. It decodes the training split."""
    # The first kind that counts anything has the data's classes.
    kind = next((kind for kind in task.label_kinds or () if kind.unit), None)
    if not isinstance(kind, KINDS_WITH_CLASSES):
        return {}
    if not any(_setting(task, key) for key in (*_OFF, *SWAPS.values())):
        return {}
    if "train" not in task.dataset.splits or not task.dataset["train"].summary.class_counts:
        return {}  # Checking the data says why.
    # The matrices are small. Beside any other work, BLAS's threads would spin, and take up to 20 times as long.
    with threadpoolctl.threadpool_limits(1, "blas"):
        return _Chooser(task, kind, pending).choose()
