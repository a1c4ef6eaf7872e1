"""A model as two levels of blocks, in the order that they run, with their shapes and sizes."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from official_ext.reporting import samples
from official_ext.tasks.base.interface import AnyTask

_ANY_SIDE = 64
_MOST_GROUPS, _MOST_PARTS, _MOST_SHAPES = 5, 14, 4


@dataclasses.dataclass(frozen=True)
class Block:
    """`shapes` are those of its outputs, without the batch axis."""

    name: str
    kind: str
    parameters: int
    shapes: list[str]
    parts: list["Block"] = dataclasses.field(default_factory=list)


def _shapes(value: Any) -> list[str]:
    pairs = value.items() if isinstance(value, dict) else [("", value)]
    found = [
        f"{name}: " * (len(pairs) > 1) + (" × ".join(map(str, tensor.shape[1:])) or "1")
        for name, nest in pairs
        for tensor in tf.nest.flatten(nest)
        if tf.is_tensor(tensor) and tensor.shape.rank
    ]
    return found if len(found) <= _MOST_SHAPES else [*found[: _MOST_SHAPES - 1], f"and {len(found) - 3} more"]


def _size(layer: tf_keras.layers.Layer) -> int:
    return sum(weight.shape.num_elements() for weight in {id(each): each for each in layer.weights}.values())


@contextlib.contextmanager
def _recording(model: tf_keras.Model) -> Iterator[list[Block]]:
    """Yields a list that gains the model's children as they are called. Only these objects change, and briefly."""
    open_lists: list[list[Block]] = [[]]
    seen: set[int] = set()

    def watched(layer: tf_keras.layers.Layer) -> Any:
        call = layer.call

        def record(*arguments: Any, **keywords: Any) -> Any:
            open_lists.append([])
            try:
                outputs = call(*arguments, **keywords)
            finally:
                parts = open_lists.pop()
            if id(layer) not in seen:
                seen.add(id(layer))
                open_lists[-1].append(Block(layer.name, type(layer).__name__, _size(layer), _shapes(outputs), parts))
            return outputs

        return record

    layers = [each for each in model.submodules if isinstance(each, tf_keras.layers.Layer) and "call" not in vars(each)]
    for layer in layers:
        vars(layer)["call"] = watched(layer)
    try:
        yield open_lists[0]
    finally:
        for layer in layers:
            del vars(layer)["call"]


def _merged(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    name, size = f"{blocks[0].name} … {blocks[-1].name}", sum(block.parameters for block in blocks)
    return Block(name, f"{len(blocks)} blocks", size, blocks[-1].shapes)


def _condensed(blocks: Sequence[Block]) -> list[Block]:
    """Leaves out what has no weights and keeps the shape; of too many, joins neighbours, those of one shape first."""
    kept = [
        block
        for block, before in zip(blocks, [None, *blocks], strict=False)
        if block.parameters or (before and block.shapes != before.shapes)
    ]
    if len(kept) > _MOST_PARTS:
        kept = [_merged(list(run)) for _, run in itertools.groupby(kept, lambda block: block.shapes)]
    if len(kept) > _MOST_PARTS:
        length = -(-len(kept) // _MOST_PARTS)
        return [
            dataclasses.replace(_merged(kept[start : start + length]), kind="several blocks")
            for start in range(0, len(kept), length)
        ]
    return kept


def describe(task: AnyTask, model: tf_keras.Model) -> dict[str, Any]:
    """Runs the model once, on a blank image."""
    features = task.blank_features(model, _ANY_SIDE)
    with samples.on_first_replica(model), _recording(model) as called:
        outputs = model(features, training=False)
    groups = [block for block in called if block.parameters or block.parts]
    if not 1 <= len(groups) <= _MOST_GROUPS:
        groups = [Block(model.name, type(model).__name__, _size(model), _shapes(outputs), called)]
    return {
        "kind": type(model).__name__,
        "parameters": _size(model),
        "inputs": _shapes(features),
        "outputs": _shapes(outputs),
        "groups": [dataclasses.replace(group, parts=_condensed(group.parts)) for group in groups],
    }
