"""Reads a checkpoint's variables by the attributes that lead to them."""

import os
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import trackable_object_graph_pb2

from official_ext.common import files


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
