"""ONNX, through tf2onnx and onnxruntime. Loading needs no TensorFlow."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from official_ext.common import environment
from official_ext.common.errors import UserError
from official_ext.serving.formats import INPUT, Graph, Runtime

_ERRORS_ONLY = 3
_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")


def _name_axes(model: Any) -> None:
    """Names the free axes, which the converter only numbers."""
    for axis, name in zip(model.graph.input[0].type.tensor_type.shape.dim, ("batch", "height", "width"), strict=False):
        if not axis.dim_value:
            axis.dim_param = name


def _round_scales_up(model: Any) -> None:
    """The converter turns a resize from 3 to 10 into a scale just under 10/3, from which ONNX makes 9."""
    from onnx import numpy_helper

    names = {node.input[2] for node in model.graph.node if node.op_type == "Resize"}
    for constant in model.graph.initializer:
        if constant.name in names:
            scales = numpy_helper.to_array(constant)
            raised = np.where(scales % 1 == 0, scales, np.nextafter(scales, np.float32(np.inf)))
            constant.CopyFrom(numpy_helper.from_array(raised, constant.name))


def _keep_selects(_: Any, nodes: list[Any]) -> list[Any]:
    """The converter would turn `tf.where` into products and a sum, through which a raster's NaN leaks."""
    for node in nodes:
        if node.type in ("Select", "SelectV2"):
            node.set_attr("handles_nan", True)
    return nodes


def write(graph: Graph, path: Path, opset: int) -> None:
    import tf2onnx

    model, _ = tf2onnx.convert.from_function(
        graph.function(), [graph.spec()], opset=opset, custom_rewriter=[_keep_selects]
    )
    _name_axes(model)
    _round_scales_up(model)
    path.write_bytes(model.SerializeToString())
    try:
        load(path)
    except Exception as error:  # The converter leaves an op that it does not know in the graph.
        raise UserError(f"ONNX cannot hold this model: {error}. Use --format=saved_model.") from None


def load(path: Path) -> Runtime:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERRORS_ONLY
    # Its default counts the machine's cores, not those that this process may use.
    options.intra_op_num_threads = environment.usable_cores()
    # Its threads would spin between calls, while the caller decodes and writes images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers = [name for name in _PROVIDERS if name in onnxruntime.get_available_providers()]
    session = onnxruntime.InferenceSession(str(path), options, providers)
    names = [output.name for output in session.get_outputs()]
    return lambda images: dict(zip(names, session.run(names, {INPUT: images}), strict=True))
