"""`task.init_checkpoint`: first weights from another run, with classes matched by name."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from tensorflow.core.protobuf import trackable_object_graph_pb2

from official_ext.common import display, files
from official_ext.common.errors import UserError, suggest
from official_ext.common.logs import log
from official_ext.config import saving
from official_ext.data.dataset import DataInfo

HEAD, BRANCHES = "head", "branches"
# The attribute of a student that projects its features onto a teacher's. It always starts afresh.
TRAINING_ONLY = "distillation"

# Each variable of a module, with its path and the value for it.
Values = list[tuple[str, tf.Variable, Any]]


class CheckpointGraph:
    """A checkpoint's graph of objects. A node is a number, or None for one that the checkpoint lacks."""

    def __init__(self, prefix: str) -> None:
        folder, name = os.path.split(prefix)
        self._reader = tf.compat.v1.train.NewCheckpointReader(os.path.join(files.glob_safe(folder), name))
        serialised = self._reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")
        self._nodes = trackable_object_graph_pb2.TrackableObjectGraph.FromString(serialised).nodes

    def children(self, node: int | None) -> dict[str, int]:
        return {} if node is None else {child.local_name: child.node_id for child in self._nodes[node].children}

    def values(self, module: Any, node: int | None, name: str) -> list[tuple[str, tf.Variable, Any]]:
        """Each variable of `module`, with its path and stored value. ValueError if either side has one more."""
        pairs = list(self._pair(module, node, name))
        for path, _, key in pairs:
            if key is None:
                raise ValueError(f"it has no {path}")
        if extra := self._keys_under(node) - {key for _, _, key in pairs}:
            raise ValueError(f"this model has no {min(extra).partition('/.')[0]}")
        return [(path, variable, self._reader.get_tensor(key)) for path, variable, key in pairs]

    def _key(self, node: int | None) -> str | None:
        attributes = [] if node is None else self._nodes[node].attributes
        return next((each.checkpoint_key for each in attributes if each.name == "VARIABLE_VALUE"), None)

    def _keys_under(self, node: int | None) -> set[str]:
        pending, seen = [node], set()
        while pending:
            if (current := pending.pop()) not in seen:
                seen.add(current)
                pending += self.children(current).values()
        return set(filter(None, map(self._key, seen)))

    def _pair(self, owner: Any, node: int | None, path: str) -> Iterator[tuple[str, tf.Variable, str | None]]:
        if isinstance(owner, tf.Variable):
            yield path, owner, self._key(node)
            return
        stored = self.children(node)
        for name, child in tf.train.TrackableView.children(owner).items():
            yield from self._pair(child, stored.get(name), f"{path}/{name}")


@dataclasses.dataclass(frozen=True)
class InitCheckpoint:
    """The checkpoint that a run starts from.

    Attributes:
        modules: The names in `task.init_checkpoint_modules`.
        info: The classes and statistics of its run; None for a checkpoint that has no run around it.
    """

    prefix: str
    modules: Sequence[str]
    info: DataInfo | None

    @classmethod
    def find(cls, location: str, modules: str | Sequence[str]) -> "InitCheckpoint":
        prefix = _find_prefix(location)
        return cls(prefix, [modules] if isinstance(modules, str) else list(modules), _read_info(prefix))

    def loads(self, module: str) -> bool:
        return "all" in self.modules or module in self.modules


def _find_prefix(location: str) -> str:
    prefix = location.removesuffix(".index")
    if tf.io.gfile.exists(f"{prefix}.index"):
        return prefix
    for folder in (os.path.join(location, "best"), location):
        # Not `latest_checkpoint`, which takes the path as a glob.
        state = tf.train.get_checkpoint_state(folder)
        if state and tf.io.gfile.exists(f"{state.model_checkpoint_path}.index"):
            return str(state.model_checkpoint_path)
    raise UserError(
        f"task.init_checkpoint: there is no checkpoint at {location}."
        " Give a run directory, or a prefix such as RUN/ckpt-1000."
    )


def run_folder(location: str) -> str | None:
    """The run that a checkpoint belongs to, if any. `location` is as in `task.init_checkpoint`."""
    prefix = _find_prefix(location)
    folder = os.path.dirname(prefix if files.is_remote(prefix) else os.path.realpath(f"{prefix}.index"))
    if os.path.basename(folder) == "best":
        folder = os.path.dirname(folder)
    # Only our checkpoints have a state file, so another tool's metadata.json is never read.
    is_ours = tf.io.gfile.exists(f"{prefix}.state.json") and tf.io.gfile.exists(os.path.join(folder, "metadata.json"))
    return folder if is_ours else None


def _read_info(prefix: str) -> DataInfo | None:
    if not (folder := run_folder(prefix)):
        return None
    path = os.path.join(folder, "metadata.json")
    try:
        with tf.io.gfile.GFile(path, "rb") as file:
            metadata = json.loads(file.read())
        saving.check_format_version(metadata["format_version"], path)
        # A task with its own input pipeline records no classes.
        return DataInfo.from_metadata(metadata) if "classes" in metadata else None
    except (ValueError, KeyError, TypeError, tf.errors.OpError) as error:
        raise UserError(
            f"task.init_checkpoint: {path} is damaged ({error!r}), and it names the checkpoint's classes."
            " Restore it, or copy the checkpoint's files to an empty folder to load them without names."
        ) from None


def _listed(names: Sequence[str]) -> str:
    return display.some_names(names, 20) or "none"


def _fits(values: Values) -> bool:
    return all(np.shape(value) == tuple(variable.shape) for _, variable, value in values)


def _require_fit(values: Values, but_for_last_axis: bool) -> None:
    axes = slice(-1 if but_for_last_axis else None)
    for path, variable, value in values:
        if np.shape(value)[axes] != tuple(variable.shape)[axes]:
            raise ValueError(f"its {path} has shape {np.shape(value)}, and this model's {variable.shape}")


def _by_name(head: Any, values: Values, stored: Sequence[str], classes: Sequence[str]) -> Values | None:
    """The head's values with each output moved to its class's place. None if its outputs cannot be told apart."""
    name_channels = getattr(head, "channel_names", list)
    theirs, ours = name_channels(stored), name_channels(classes)
    stored_at = {name: place for place, name in enumerate(theirs)}
    kept = [place for place, name in enumerate(ours) if name in stored_at]
    moved, found_outputs = [], False
    for path, variable, value in values:
        if np.shape(value)[-1:] == (len(theirs),) and variable.shape[-1] == len(ours):
            merged, found_outputs = np.array(variable), True
            merged[..., kept] = value[..., [stored_at[ours[place]] for place in kept]]
            value = merged
        moved.append((path, variable, value))
    return moved if found_outputs and _fits(moved) else None


def _head_values(head: Any, values: Values, start: InitCheckpoint, classes: Sequence[str]) -> Values:
    """What the head takes from the checkpoint: nothing if it starts fresh."""
    stored = start.info.classes if start.info else []
    if not (stored and classes) or list(stored) == list(classes):
        if not _fits(values):
            log.info("The head starts fresh: the checkpoint's has another number of outputs.")
            return []
        if classes and not stored:
            log.warning(
                "%s has no run around it that names its classes, so they are taken to be, in this order: %s."
                " If they are not, leave the head out of task.init_checkpoint_modules.",
                start.prefix,
                _listed(classes),
            )
        return values
    before, after = set(stored), set(classes)
    if not before & after:
        log.info("The head starts fresh: the data has none of the checkpoint's classes (%s).", _listed(stored))
        return []
    moved = _by_name(head, values, stored, classes)
    if moved is None:
        log.warning("The head starts fresh: the classes differ, and its outputs cannot be matched to their names.")
        return []
    log.info(
        "Classes are matched by name. Kept: %s. New, with fresh weights: %s. Dropped: %s.",
        _listed([name for name in classes if name in before]),
        _listed([name for name in classes if name not in before]),
        _listed([name for name in stored if name not in after]),
    )
    return moved


def _branch_values(
    graph: CheckpointGraph, branches: Mapping[str, Any], node: int | None, start: InitCheckpoint
) -> Values:
    """Those of a detector's branches that the checkpoint has, in the same shape.

    A branch with named outputs has `by_name(values, statistics)`, which moves them to their places.
    """
    stored, found = graph.children(node), Values()
    for name, branch in branches.items():
        with contextlib.suppress(ValueError):
            values = graph.values(branch, stored.get(name), f"{BRANCHES}/{name}")
            if start.info and hasattr(branch, "by_name"):
                values = branch.by_name(values, start.info.statistics)
            if _fits(values):
                found += values
                continue
        log.info("The branch for '%s' starts fresh: the checkpoint has none of its shape.", name)
    return found


def _head_of(model: tf_keras.Model) -> Any:
    if hasattr(model, HEAD):
        return model.head
    return next((layer for layer in reversed(model.layers) if layer.variables and layer.name != TRAINING_ONLY), None)


def _modules_of(model: tf_keras.Model, start: InitCheckpoint) -> dict[str, Any]:
    """The wanted modules, which are the model's attributes."""
    modules = {
        name: child
        for name, child in tf.train.TrackableView.children(model).items()
        if isinstance(child, tf.Variable) or getattr(child, "variables", None)
    }
    for name in start.modules:
        if name != "all" and name not in modules:
            raise UserError(f"task.init_checkpoint_modules: no module '{name}'. {suggest(name, ['all', *modules])}")
    # A Sequential lists each layer under two names.
    names: dict[int, str] = {}
    for name in filter(start.loads, modules):
        names.setdefault(id(modules[name]), name)
    return {name: modules[name] for name in names.values()}


def load(model: tf_keras.Model, start: InitCheckpoint, classes: Sequence[str]) -> None:
    """Loads the weights that were scored into a model that was built for `classes`."""
    modules, head, loaded = _modules_of(model, start), _head_of(model), {}
    modules.pop(TRAINING_ONLY, None)
    # A last layer is taken for the head only where classes explain a difference.
    if not (classes or hasattr(model, HEAD)):
        head = None
    try:
        graph = CheckpointGraph(start.prefix)
        roots = graph.children(0)
        nodes = graph.children(roots.get("ema", roots.get("model", 0)))
        for name, module in modules.items():
            if name == BRANCHES and isinstance(module, Mapping):
                loaded[name] = _branch_values(graph, module, nodes.get(name), start)
            else:
                loaded[name] = graph.values(module, nodes.get(name), name)
                _require_fit(loaded[name], but_for_last_axis=module is head)
    except (ValueError, RuntimeError, tf.errors.OpError) as error:
        raise UserError(
            f"task.init_checkpoint: {start.prefix} does not fit this model: {error}. Use that run's model settings,"
            " or name the modules that do fit in task.init_checkpoint_modules."
        ) from None
    for name, module in modules.items():
        if module is head:
            loaded[name] = _head_values(head, loaded[name], start, classes)
        for _, variable, value in loaded[name]:
            variable.assign(value)
    log.info("Loaded %s from %s.", ", ".join(name for name in loaded if loaded[name]) or "nothing", start.prefix)
