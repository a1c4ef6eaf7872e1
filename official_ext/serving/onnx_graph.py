"""Rewrites a converted ONNX graph into forms that runtimes fuse, and that OpenVINO loads.

A rule replaces one node by standard ops of the same value, up to rounding. Where it does not match, the graph stays as
it is. Rules live here and not in the models, whose own arithmetic stored runs depend on bit for bit.
"""

import collections
import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

Node: TypeAlias = onnx.NodeProto
# A tensor's role, in capitals if it must be a constant; or an op, and the patterns of its first inputs.
Pattern = str | tuple[Any, ...]
# It returns the output of the last node that it added, which takes the given one's place; or None.
Rule = Callable[["Editor", Node], str | None]

_LAYER_NORM_OPSET = 17
_FEW_CHANNELS = 4
_TO_THE_END = 10**9


def attribute(node: Node, name: str, default: Any = None) -> Any:
    return _attributes(node).get(name, default)


def _attributes(node: Node) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _bodies(node: Node) -> Iterator[onnx.GraphProto]:
    return (each.g for each in node.attribute if each.type == onnx.AttributeProto.GRAPH)


def inputs_of(node: Node) -> list[str]:
    """With what a loop's body reads from outside."""
    return [*node.input, *(name for body in _bodies(node) for inner in body.node for name in inputs_of(inner))]


class Editor:
    """A model's main graph, with what rules ask of it."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = graph = model.graph
        self.opset = next(each.version for each in model.opset_import if not each.domain)
        self.takes_bytes = graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
        self.makers = {name: node for node in graph.node for name in node.output}
        self._constants = {each.name: each for each in graph.initializer}
        self._readers = collections.Counter(name for node in graph.node for name in inputs_of(node))
        self._readers.update(each.name for each in graph.output)
        inferred = onnx.shape_inference.infer_shapes(model).graph
        self.ranks = {each.name: len(each.type.tensor_type.shape.dim) for each in (*inferred.value_info, *graph.input)}
        taken = {*self.makers, *self._constants, *(node.name for node in graph.node)}
        self._names = (name for number in itertools.count() if (name := f"rewritten_{number}") not in taken)
        self._nodes: list[Node] = []

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def value(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self._constants[name])

    def has_one_reader(self, name: str) -> bool:
        return self._readers[name] == 1

    def match(self, name: str, pattern: Pattern, roles: dict[str, str] | None = None) -> dict[str, str] | None:
        """The tensors by their roles. An op's name stands for the output of its last node in the pattern."""
        roles = roles or {}
        if isinstance(pattern, str):
            fits = roles.get(pattern, name) == name and (self.is_constant(name) or not pattern.isupper())
            return roles | {pattern: name} if fits else None
        (op, *parts), node = pattern, self.makers.get(name)
        if node is None or node.op_type != op or len(node.input) < len(parts):
            return None
        for inputs in (node.input, *[node.input[::-1]] * (op in ("Add", "Mul"))):
            found: dict[str, str] | None = roles | {op: name}
            for own, part in zip(inputs, parts, strict=False):
                found = found and self.match(own, part, found)
            if found:
                return found
        return None

    def add_constant(self, value: np.ndarray) -> str:
        self._graph.initializer.append(numpy_helper.from_array(value, name := next(self._names)))
        self._constants[name] = self._graph.initializer[-1]
        return name

    def add(self, op: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        """Adds a node, and returns its output. An array among the inputs becomes a constant."""
        names = [each if isinstance(each, str) else self.add_constant(each) for each in inputs]
        self._nodes.append(helper.make_node(op, names, [name := next(self._names)], name, **attributes))
        return name

    def rewrite(self, rules: Iterable[Rule]) -> None:
        """Gives each node in turn to the first rule that takes it, then drops what nothing reads. Call it once."""
        for node in self._graph.node:
            if any(rule(self, node) for rule in rules):
                self._nodes[-1].output[0] = node.output[0]
            else:
                self._nodes.append(copy.deepcopy(node))
            self.makers.update(dict.fromkeys(node.output, self._nodes[-1]))
        needed, kept = {each.name for each in self._graph.output}, []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(inputs_of(node))
                kept.append(node)
        del self._graph.node[:]
        self._graph.node.extend(reversed(kept))
        for place in reversed(range(len(self._graph.initializer))):
            if self._graph.initializer[place].name not in needed:
                del self._graph.initializer[place]


def _sum_of_pixels_as_product(graph: Editor, node: Node) -> str | None:
    """`image_ops.resize` sums [cells, pixels, 3] over the pixels, which takes 20 times as long as a matrix product."""
    shape = ("Concat", "cells", "pixels", "CHANNELS")
    patterns = (("ReduceSum", ("Reshape", "x", each), "AXES") for each in (shape, ("Cast", shape)))
    found = next(filter(None, (graph.match(node.output[0], each) for each in patterns)), None)
    # A product would spread a raster's NaN to its other bands.
    if not (found and graph.takes_bytes and len(graph.makers[found["Concat"]].input) == 3):
        return None
    channels, axes = graph.value(found["CHANNELS"]).tolist(), graph.value(found["AXES"]).tolist()
    if axes != [1] or attribute(node, "keepdims", 1) or len(channels) != 1 or not 0 < channels[0] <= _FEW_CHANNELS:
        return None
    if (source := graph.makers.get(found["x"])) is None or source.op_type != "ReduceSum":
        return None
    one = np.ones(1, np.int64)
    pixels = graph.add("Gather", graph.add("Shape", found["Reshape"]), one)
    ones = graph.add("Tile", np.eye(channels[0], dtype=np.float32), graph.add("Concat", pixels, one, axis=0))
    return graph.add("MatMul", graph.add("Flatten", found["Reshape"], axis=1), ones)


def _padding_into_pooling(graph: Editor, node: Node) -> str | None:
    """No zero exceeds a ReLU's output. A `Pad` would take the maps out of the convolutions' layout, and back."""
    if not (found := graph.match(node.output[0], ("MaxPool", ("Pad", ("Relu",), "PADS")))):
        return None
    pad, window = graph.makers[found["Pad"]], _attributes(node)
    pads = graph.value(found["PADS"]).reshape(2, -1)
    is_plain = len(pad.input) == 2 and attribute(pad, "mode", b"constant") == b"constant" and len(node.output) == 1
    if not is_plain or window.keys() - {"kernel_shape", "strides"} or pads[:, :2].any() or (pads < 0).any():
        return None
    if (pads[:, 2:] >= window["kernel_shape"]).any():
        return None
    return graph.add("MaxPool", found["Relu"], pads=pads[:, 2:].ravel().tolist(), **window)


def is_pointwise(graph: Editor, node: Node) -> bool:
    """Whether it is a plain 1 x 1 convolution."""
    if node.op_type != "Conv" or not graph.is_constant(node.input[1]) or attribute(node, "group", 1) != 1:
        return False
    is_dense = max(attribute(node, "strides", [1])) == 1 and not any(attribute(node, "pads", []))
    return is_dense and graph.value(node.input[1]).shape[2:] == (1, 1)


def _picking_into_convolution(graph: Editor, node: Node) -> str | None:
    """`ConvNorm` picks every other pixel before a 1 x 1 convolution, for oneDNN's sake."""
    found = graph.match(node.output[0], ("Conv", ("Slice", "x", "STARTS", "ENDS", "AXES", "STEPS")))
    if not (found and is_pointwise(graph, node)):
        return None
    steps = dict(zip(*(graph.value(found[role]).tolist() for role in ("AXES", "STEPS")), strict=True))
    strides = [steps.pop(axis, 1) for axis in (2, 3)]
    is_whole = not graph.value(found["STARTS"]).any() and graph.value(found["ENDS"]).min() >= _TO_THE_END
    if not is_whole or min(strides) < 1 or set(steps.values()) - {1}:
        return None
    return graph.add("Conv", found["x"], *node.input[1:], kernel_shape=[1, 1], strides=strides)


def _blocks_into_convolution(graph: Editor, node: Node) -> str | None:
    """A 1 x 1 convolution of blocks of pixels is a strided one of the pixels."""
    found = graph.match(node.output[0], ("Conv", ("SpaceToDepth", "x"), "KERNEL"))
    if not (found and is_pointwise(graph, node)):
        return None
    side, kernel = attribute(graph.makers[found["SpaceToDepth"]], "blocksize"), graph.value(found["KERNEL"])
    kernel = kernel.reshape(len(kernel), side, side, -1).transpose(0, 3, 1, 2)
    return graph.add("Conv", found["x"], kernel, *node.input[2:], kernel_shape=[side] * 2, strides=[side] * 2)


def _copies_as_resize(graph: Editor, node: Node) -> str | None:
    """A detector's `doubled` is nearest-neighbour upsampling."""
    if not (found := graph.match(node.output[0], ("DepthToSpace", ("Concat", "x", "x", "x", "x")))):
        return None
    copies = graph.makers[found["Concat"]]
    form = attribute(copies, "axis"), len(copies.input), attribute(node, "blocksize"), attribute(node, "mode", b"DCR")
    if form != (1, 4, 2, b"DCR"):
        return None
    nearest = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return graph.add("Resize", found["x"], "", np.array([1, 1, 2, 2], np.float32), **nearest)


def _layer_norm_as_one_op(graph: Editor, node: Node) -> str | None:
    """Keras' layer becomes twelve ops, in an order that no runtime knows."""
    variance = ("ReduceMean", ("Mul", "centred", "centred"))
    scale = ("Mul", ("Reciprocal", ("Sqrt", ("Add", variance, "EPSILON"))), "GAMMA")
    found = graph.match(node.output[0], ("Add", ("Mul", "x", scale), ("Sub", "BETA", ("Mul", "mean", "scale"))))
    found = found and graph.match(found["scale"], scale, found)
    if not (found and graph.opset >= _LAYER_NORM_OPSET and graph.match(found["centred"], ("Sub", "x", "mean"), found)):
        return None
    for name, source in ((found["mean"], "x"), (found["ReduceMean"], "squares")):
        if not graph.match(name, ("ReduceMean", source), found):
            return None
        mean = graph.makers[name]
        axes = graph.value(mean.input[1]).tolist() if mean.input[1:] else attribute(mean, "axes")
        if axes not in ([-1], [graph.ranks.get(found["x"], 0) - 1]) or not attribute(mean, "keepdims", 1):
            return None
    gamma, beta, epsilon = (graph.value(found[role]) for role in ("GAMMA", "BETA", "EPSILON"))
    if (gamma.ndim, beta.shape, epsilon.size) != (1, gamma.shape, 1):
        return None
    return graph.add("LayerNormalization", found["x"], found["GAMMA"], found["BETA"], epsilon=epsilon.item())


def _gelu_with_division(graph: Editor, node: Node) -> str | None:
    """ONNX Runtime fuses GELU only as it is written, and TensorFlow has turned its division into a product."""
    found = graph.match(node.output[0], ("Erf", ("Mul", "x", "FACTOR")))
    if not found or (factor := graph.value(found["FACTOR"])).ndim or not math.isclose(factor, 0.5**0.5, rel_tol=1e-6):
        return None
    return graph.add("Erf", graph.add("Div", found["x"], np.array(2**0.5, factor.dtype)))


def _hard_sigmoid_as_one_op(graph: Editor, node: Node) -> str | None:
    found = graph.match(node.output[0], ("Mul", ("Clip", ("Add", "x", "SHIFT"), "LEAST", "MOST"), "SLOPE"))
    values = [graph.value(found[role]) for role in ("SHIFT", "LEAST", "MOST", "SLOPE")] if found else []
    if not found or any(each.size != 1 or each.ndim > graph.ranks.get(found["x"], 0) for each in values):
        return None
    shift, least, most, slope = (each.item() for each in values)
    if least or not math.isclose(most * slope, 1, rel_tol=1e-6):
        return None
    return graph.add("HardSigmoid", found["x"], alpha=slope, beta=shift * slope)


def _norm_into_convolution(graph: Editor, node: Node) -> str | None:
    """The converter folds a batch norm into the convolution before it, unless that is depthwise."""
    found = graph.match(node.output[0], ("Add", ("Mul", ("Conv", "x", "KERNEL"), "SCALE"), "OFFSET"))
    if not found or len((conv := graph.makers[found["Conv"]]).input) > 2 or not graph.has_one_reader(found["Conv"]):
        return None
    kernel, scale, offset = (graph.value(found[role]) for role in ("KERNEL", "SCALE", "OFFSET"))
    if kernel.ndim != 4 or {scale.shape, offset.shape} - {(len(kernel), 1, 1), (1, len(kernel), 1, 1)}:
        return None
    return graph.add("Conv", found["x"], kernel * scale.reshape(-1, 1, 1, 1), offset.ravel(), **_attributes(conv))


def _dense_as_one_op(graph: Editor, node: Node) -> str | None:
    found = graph.match(node.output[0], ("Add", ("MatMul", "x", "KERNEL"), "BIAS"))
    if not found or graph.ranks.get(found["x"]) != 2 or not graph.has_one_reader(found["MatMul"]):
        return None
    if graph.value(found["BIAS"]).shape != graph.value(found["KERNEL"]).shape[1:]:
        return None
    return graph.add("Gemm", found["x"], found["KERNEL"], found["BIAS"])


def _dense_without_bias(graph: Editor, node: Node) -> str | None:
    """So that int8 finds every dense layer. The converter also drops a bias of zeros."""
    found = graph.match(node.output[0], ("MatMul", "x", "KERNEL"))
    if not found or graph.ranks.get(found["x"]) != 2 or (kernel := graph.value(found["KERNEL"])).ndim != 2:
        return None
    if np.isin(kernel, (0, 1)).all():  # A sum in the post-processing, which is no layer.
        return None
    return graph.add("Gemm", found["x"], found["KERNEL"], np.zeros(kernel.shape[1], kernel.dtype))


def scale_into_weights(graph: Editor, node: Node) -> str | None:
    """A factor for each channel, after a dense layer or a layer norm."""
    for op in ("Gemm", "LayerNormalization"):
        found = graph.match(node.output[0], ("Mul", (op, "x", "WEIGHTS", "BIAS"), "SCALE"))
        if not found or not graph.has_one_reader(found[op]):
            continue
        weights, bias, scale = (graph.value(found[role]) for role in ("WEIGHTS", "BIAS", "SCALE"))
        own = _attributes(graph.makers[found[op]])
        if scale.shape in ((), weights.shape[-1:]) and not own.get("transB"):
            return graph.add(op, found["x"], weights * scale, bias * scale, **own)
    return None


def _separate_loop_outputs(graph: onnx.GraphProto) -> None:
    """OpenVINO refuses a loop whose body gives one of its inputs as an output."""
    for body in (body for node in graph.node for body in _bodies(node)):
        inputs = {each.name for each in body.input}
        for place, output in enumerate(body.output):
            if output.name in inputs:
                body.node.append(helper.make_node("Identity", [output.name], [name := f"{output.name}/{place}"]))
                output.name = name
        _separate_loop_outputs(body)


def _name_axes(graph: onnx.GraphProto) -> None:
    """Names the free axes, which the converter only numbers."""
    for axis, name in zip(graph.input[0].type.tensor_type.shape.dim, ("batch", "height", "width"), strict=False):
        if not axis.dim_value:
            axis.dim_param = name


def _round_scales_up(graph: onnx.GraphProto) -> None:
    """The converter turns a resize from 3 to 10 into a scale just under 10/3, from which ONNX makes 9."""
    names = {node.input[2] for node in graph.node if node.op_type == "Resize"}
    for constant in graph.initializer:
        if constant.name in names:
            scales = numpy_helper.to_array(constant)
            raised = np.where(scales % 1 == 0, scales, np.nextafter(scales, np.float32(np.inf)))
            constant.CopyFrom(numpy_helper.from_array(raised, constant.name))


_RULES: tuple[Rule, ...] = (
    _sum_of_pixels_as_product,
    _padding_into_pooling,
    _picking_into_convolution,
    _blocks_into_convolution,
    _copies_as_resize,
    _layer_norm_as_one_op,
    _gelu_with_division,
    _hard_sigmoid_as_one_op,
    _norm_into_convolution,
    _dense_as_one_op,
    scale_into_weights,
)


def finish(model: onnx.ModelProto) -> None:
    """Mends and speeds up, in place, what tf2onnx gave."""
    _name_axes(model.graph)
    _round_scales_up(model.graph)
    _separate_loop_outputs(model.graph)
    Editor(model).rewrite(_RULES)
    Editor(model).rewrite([_dense_without_bias])
