"""Static int8 quantisation of an ONNX model, as the QuantizeLinear and DequantizeLinear pairs that runtimes fuse.

The hidden convolutions and dense layers are quantised. The preprocessing, attention, norms, output layers and
post-processing stay in float: eight bits are too few for raw bands, and for the logits that boxes are decoded from.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import helper
from onnxruntime import quantization
from onnxruntime.quantization import quant_utils

from official_ext.common import logs
from official_ext.common.errors import UserError
from official_ext.serving import onnx_graph
from official_ext.serving.formats import INPUT, Runtime
from official_ext.serving.onnx_graph import Editor, Node

_LAYERS = ("Conv", "Gemm")
# What stays in int8 between two convolutions.
_LINKS = ("Relu", "LeakyRelu", "Clip", "Sigmoid", "Add", "Mul", "Concat", "MaxPool", "Resize", "DepthToSpace")
_SMOOTHING_EXAMPLES = 16
_EARLY_CONVOLUTIONS = 12  # Three inverted residual blocks.
_TINY = 1e-5

Calibration = Callable[[int], Iterable[np.ndarray]]


def _after_first_depthwise(nodes: Sequence[Node]) -> Sequence[Node]:
    """In a MobileNet or an EfficientNet, most of the rounding error comes from the first blocks. They stay in float."""
    early = [place for place, node in enumerate(nodes) if node.op_type == "Conv"][:_EARLY_CONVOLUTIONS]
    return nodes[max((at + 1 for at in early if onnx_graph.attribute(nodes[at], "group", 1) > 1), default=0) :]


def _chosen(model: onnx.ModelProto) -> list[Node]:
    """The nodes to quantise, in order."""
    constants, nodes = {"", *(each.name for each in model.graph.initializer)}, model.graph.node
    layers = {node.name for node in nodes if node.op_type in (*_LAYERS, "ConvTranspose") and node.input[1] in constants}
    hidden: set[str] = set()
    for node in reversed(nodes):
        if node.name in layers or hidden.intersection(node.output):
            hidden.update(node.input)
    # A transformer's patches become its residual stream, which is in float.
    tokens = {node.input[0] for node in nodes if node.op_type == "Transpose"}
    chosen, maps = [], set[str]()
    for node in _after_first_depthwise(nodes):
        inputs = set(node.input) - constants
        is_layer = node.op_type in _LAYERS and node.name in layers and node.output[0] not in tokens
        if node.output[0] in hidden and (is_layer or (node.op_type in _LINKS and inputs and inputs <= maps)):
            chosen.append(node)
            maps.update(node.output if node.op_type != "Gemm" else ())
    return chosen


def _largest_by_channel(
    model: onnx.ModelProto, names: Iterable[str], images: Iterable[np.ndarray], load: Callable[[bytes], Runtime]
) -> dict[str, np.ndarray]:
    """The largest magnitude in each channel of those tensors, whose second axis is the channels."""
    probed, largest = copy.deepcopy(model), dict.fromkeys(names, np.zeros(1, np.float32))
    del probed.graph.output[:]
    probed.graph.output.extend(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in largest)
    run = load(probed.SerializeToString())
    for image in images:
        for name, values in run(image[None]).items():
            largest[name] = np.maximum(largest[name], np.abs(values).max(axis=(0, *range(2, values.ndim))))
    return largest


def _smooth(model: onnx.ModelProto, images: Iterable[np.ndarray], load: Callable[[bytes], Runtime]) -> None:
    """SmoothQuant (Xiao et al., 2023), where floats enter a layer: half of each channel's range moves into the weights.

    A few of a transformer's channels are far larger than the rest, which one scale for all would round to nothing.
    """
    graph, chosen = Editor(model), _chosen(model)
    in_int8 = {node.output[0] for node in chosen if node.op_type != "Gemm"}
    layers = [
        node
        for node in chosen
        if node.input[0] not in in_int8
        and (onnx_graph.is_pointwise(graph, node) or (node.op_type == "Gemm" and not node.attribute))
    ]
    if not (names := {node.name for node in layers}):
        return
    largest = _largest_by_channel(model, (node.input[0] for node in layers), images, load)

    def by_input(node: Node) -> np.ndarray:
        """The weights as [inputs, outputs]."""
        weights = graph.value(node.input[1])
        return weights if node.op_type == "Gemm" else weights[:, :, 0, 0].T

    @functools.cache
    def smoothed(name: str, op: str) -> tuple[str, np.ndarray]:
        """The scaled input, which its layers share, and the factors for their weights."""
        weights = np.abs(np.hstack([by_input(node) for node in layers if node.input[0] == name])).max(axis=1)
        factors = np.sqrt(np.maximum(largest[name], _TINY) / np.maximum(weights, _TINY))
        # A channel that these few images left silent must not be blown up in the others.
        factors = np.maximum(factors, np.median(factors) / 4)
        return graph.add("Mul", name, (1 / factors).reshape(-1, *[1, 1] * (op == "Conv"))), factors

    def rule(graph: Editor, node: Node) -> str | None:
        if node.name not in names:
            return None
        inputs, factors = smoothed(node.input[0], node.op_type)
        weights = by_input(node) * factors[:, None]
        return graph.add(
            node.op_type, inputs, weights if node.op_type == "Gemm" else weights.T[..., None, None], *node.input[2:]
        )

    graph.rewrite([rule])
    Editor(model).rewrite([onnx_graph.scale_into_weights])


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, images: Iterator[np.ndarray]) -> None:
        self._images = images

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({INPUT: image[None]} for image in self._images), None)


def write(
    model: onnx.ModelProto, path: Path, calibration: Calibration, count: int, load: Callable[[bytes], Runtime]
) -> None:
    """Calibrates on `count` images. It uses the model up."""
    if not _chosen(model):
        raise UserError("--quantize=int8: this model has no hidden convolution or dense layer. Leave the flag out.")
    _smooth(model, calibration(min(count, _SMOOTHING_EXAMPLES)), load)
    own = {each.key: each.value for each in model.metadata_props}
    quant_utils.add_pre_process_metadata(model)  # `onnx_graph.finish` has done that job.
    chosen = _chosen(model)

    def images() -> Iterator[np.ndarray]:
        with logs.progress_bar("Calibrating", "image") as bar:
            for image in calibration(count):
                yield image
                bar.update()

    quantization.quantize_static(
        model,
        path,
        _Reader(images()),
        op_types_to_quantize=sorted({node.op_type for node in chosen}),
        nodes_to_quantize=[node.name for node in chosen],
        per_channel=True,
        # Without VNNI, an x86 CPU adds two products in 16 bits. Weights of 7 bits cannot overflow that, so the file
        # gives on every CPU what was checked on this one.
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        calibration_providers=["CPUExecutionProvider"],
        # The mean of the images' ranges, so that one odd image does not coarsen the steps for all.
        extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm"], "CalibMovingAverage": True},
    )
    helper.set_model_props(quantized := onnx.load(path), own)  # Less the quantiser's notes to itself.
    path.write_bytes(quantized.SerializeToString())
