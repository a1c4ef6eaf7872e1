"""`task.init_checkpoint`: first weights from another run."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
import tf_keras
from tensorflow.core.protobuf import trackable_object_graph_pb2

from official_ext.common.errors import UserError, suggest
from official_ext.common.logs import log

HEAD = "head"


def _find_checkpoint(location: str) -> str:
    found = location.removesuffix(".index")
    if not tf.io.gfile.exists(f"{found}.index"):
        found = tf.train.latest_checkpoint(os.path.join(location, "best")) or tf.train.latest_checkpoint(location)
    if not found:
        raise UserError(
            f"task.init_checkpoint: there is no checkpoint at {location}."
            " Give a run directory, or a prefix such as RUN/ckpt-1000."
        )
    return found


class _Stored:
    """A checkpoint's graph of objects, in which a variable is found by the attributes that lead to it."""

    def __init__(self, prefix: str) -> None:
        self.reader = tf.compat.v1.train.NewCheckpointReader(prefix)
        serialised = self.reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")
        self.nodes = trackable_object_graph_pb2.TrackableObjectGraph.FromString(serialised).nodes

    def children(self, node: int | None) -> dict[str, int]:
        return {} if node is None else {child.local_name: child.node_id for child in self.nodes[node].children}

    def key(self, node: int | None) -> str | None:
        attributes = [] if node is None else self.nodes[node].attributes
        return next((each.checkpoint_key for each in attributes if each.name == "VARIABLE_VALUE"), None)

    def keys_under(self, node: int | None) -> set[str]:
        pending, seen = [node], set()
        while pending:
            if (current := pending.pop()) not in seen:
                seen.add(current)
                pending += self.children(current).values()
        return set(filter(None, map(self.key, seen)))

    def pair(self, owner: Any, node: int | None, path: str) -> Iterator[tuple[str, tf.Variable, str | None]]:
        """Each variable under `owner`, with its path and its key in the checkpoint, if any."""
        if isinstance(owner, tf.Variable):
            yield path, owner, self.key(node)
            return
        stored = self.children(node)
        for name, child in tf.train.TrackableView.children(owner).items():
            yield from self.pair(child, stored.get(name), f"{path}/{name}")


def _weights_of(stored: _Stored, module: Any, node: int | None, name: str) -> list[tuple[tf.Variable, Any]] | None:
    """The values for one module; None for a head that was made for another number of classes."""
    pairs = list(stored.pair(module, node, name))
    values, other_classes = [], False
    for path, variable, key in pairs:
        if key is None:
            raise ValueError(f"it has no {path}")
        value = stored.reader.get_tensor(key)
        if value.shape != tuple(variable.shape):
            if name != HEAD or value.shape[:-1] != tuple(variable.shape[:-1]):
                raise ValueError(f"its {path} has shape {value.shape}, and this model's {variable.shape}")
            other_classes = True
        values.append((variable, value))
    if extra := stored.keys_under(node) - {key for _, _, key in pairs}:
        raise ValueError(f"this model has no {min(extra).partition('/.')[0]}")
    return None if other_classes else values


def load_modules(model: tf_keras.Model, location: str, wanted: str | Sequence[str]) -> None:
    """Loads the wanted modules, which are the model's attributes, with the weights that were scored."""
    children = tf.train.TrackableView.children(model)
    modules = {
        name: child
        for name, child in children.items()
        if isinstance(child, tf.Variable) or getattr(child, "variables", None)
    }
    names = [wanted] if isinstance(wanted, str) else list(wanted)
    for name in names:
        if name != "all" and name not in modules:
            raise UserError(f"task.init_checkpoint_modules: no module '{name}'. {suggest(name, ['all', *modules])}")
    prefix = _find_checkpoint(location)
    try:
        stored = _Stored(prefix)
        roots = stored.children(0)
        nodes = stored.children(roots.get("ema", roots.get("model", 0)))
        chosen = modules if "all" in names else names
        loaded = {name: _weights_of(stored, modules[name], nodes.get(name), name) for name in chosen}
    except (ValueError, RuntimeError, tf.errors.OpError) as error:
        raise UserError(
            f"task.init_checkpoint: {prefix} does not fit this model: {error}. Use that run's model settings,"
            " or name the modules that do fit in task.init_checkpoint_modules."
        ) from None
    for values in loaded.values():
        for variable, value in values or ():
            variable.assign(value)
    log.info(
        "Loaded %s from %s.",
        ", ".join(name for name, values in loaded.items() if values) or "nothing",
        prefix,
    )
    if HEAD in loaded and loaded[HEAD] is None:
        log.info("The head starts fresh: the checkpoint has another number of classes.")
