"""The formats that come with the package. Each imports its converter and its runtime only when it is used."""

import dataclasses
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from official_ext.common import environment, files, logs
from official_ext.common.errors import UserError, import_extra
from official_ext.common.settings import setting
from official_ext.serving.formats import INPUT, ExportFormat, Graph, Runtime, register_export_format

_CALIBRATION_EXAMPLES = 200
_ONNX_ERRORS_ONLY = 3
_ONNX_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")
# What an ONNX file holds of metadata.json, for a program that is given the file alone.
_IN_THE_FILE = ("classes", "class_ids", "best_threshold", "best_class_thresholds", "inference_settings", "tile_size")


def _save_signatures(graph: Graph, folder: str, signatures: Any) -> None:
    import tensorflow as tf

    # A bare module: Keras' own saving would trace every layer for training too.
    root = tf.Module()
    root.weights = list(graph.model.variables)
    tf.saved_model.save(root, folder, signatures, tf.saved_model.SaveOptions(experimental_custom_gradients=False))


@dataclasses.dataclass
class SavedModelOptions:
    image_bytes: bool = setting(True, "Whether a model for RGB images also gets the signature for encoded files.")


@register_export_format("saved_model", SavedModelOptions)
class SavedModel(ExportFormat):
    file, runtime = "saved_model", "TensorFlow"

    def write(self, graph: Graph, path: Path, options: SavedModelOptions) -> None:
        from official_ext.serving import image_bytes

        signatures = {"serving_default": graph.function()}
        if options.image_bytes and graph.takes_raw_images and (graph.dtype, graph.shape[-1]) == ("uint8", 3):
            signatures["image_bytes"] = image_bytes.signature(graph.function(), graph.pixel_rule)
        _save_signatures(graph, str(path), signatures)

    def load(self, path: Path) -> Runtime:
        import tensorflow as tf

        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        model = tf.saved_model.load(str(path))

        def run(images: np.ndarray) -> dict[str, np.ndarray]:
            outputs = model.signatures["serving_default"](**{INPUT: tf.constant(images)})
            return {name: value.numpy() for name, value in outputs.items()}

        return run


def _keep_selects(_: Any, nodes: list[Any]) -> list[Any]:
    """The converter would turn `tf.where` into products and a sum, through which a raster's NaN leaks."""
    for node in nodes:
        if node.type in ("Select", "SelectV2"):
            node.set_attr("handles_nan", True)
    return nodes


def _onnx_runtime(model: str | bytes) -> Runtime:
    """From a file's path or its content."""
    onnxruntime = import_extra("onnxruntime", "onnx")
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONNX_ERRORS_ONLY
    # Its default counts the machine's cores, not those that this process may use.
    options.intra_op_num_threads = environment.usable_cores()
    # Its threads would spin between calls, while the caller decodes and writes images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    providers = [name for name in _ONNX_PROVIDERS if name in onnxruntime.get_available_providers()]
    session = onnxruntime.InferenceSession(model, options, providers)
    names = [output.name for output in session.get_outputs()]
    return lambda images: dict(zip(names, session.run(names, {INPUT: images}), strict=True))


def _require_int8_for_calibration(options: "OnnxOptions | TfliteOptions") -> None:
    if options.quantize != "int8" and options.calibration_examples != _CALIBRATION_EXAMPLES:
        raise UserError("--options: calibration_examples is only for int8. Add --quantize=int8.")


@dataclasses.dataclass
class OnnxOptions:
    opset: int = setting(17, "The version of ONNX's operator set.", minimum=13, maximum=18)
    quantize: str | None = setting(None, "What the hidden layers compute in; float32 if null.", choices=("int8",))
    calibration_examples: int = setting(
        _CALIBRATION_EXAMPLES, "How many training images int8 is calibrated on.", minimum=1
    )


@register_export_format("onnx", OnnxOptions)
class Onnx(ExportFormat):
    file, runtime = "model.onnx", "onnxruntime"

    def check_options(self, options: OnnxOptions) -> None:
        import_extra("onnxruntime", "onnx")
        import_extra("tf2onnx", "onnx")
        _require_int8_for_calibration(options)

    def write(self, graph: Graph, path: Path, options: OnnxOptions) -> Runtime | None:
        import onnx
        import tf2onnx

        from official_ext.serving import onnx_graph

        model, _ = tf2onnx.convert.from_function(
            graph.function(), [graph.spec()], opset=options.opset, custom_rewriter=[_keep_selects]
        )
        onnx_graph.finish(model)
        facts = {key: graph.metadata[key] for key in _IN_THE_FILE if graph.metadata.get(key) is not None}
        onnx.helper.set_model_props(model, {key: json.dumps(files.plain(value)) for key, value in facts.items()})
        path.write_bytes(model.SerializeToString())
        try:
            in_float = _onnx_runtime(str(path))
        except Exception as error:  # The converter leaves an op that it does not know in the graph.
            raise UserError(f"ONNX cannot hold this model: {error}. Use --format=saved_model.") from None
        if not options.quantize:
            return None
        from official_ext.serving import onnx_int8

        onnx_int8.write(model, path, graph.calibration, options.calibration_examples, _onnx_runtime)
        return in_float

    def load(self, path: Path) -> Runtime:
        return _onnx_runtime(str(path))


def _to_tflite(graph: Graph, quantize: str | None) -> bytes:
    import tensorflow as tf
    from tensorflow.lite.python.convert_phase import ConverterError

    with tempfile.TemporaryDirectory() as folder:
        # Only a SavedModel gives the file a signature, and so its outputs their names.
        _save_signatures(graph, folder, graph.function(batch=1))
        converter = tf.lite.TFLiteConverter.from_saved_model(files.glob_safe(folder))
        if quantize == "float16":
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.target_spec.supported_types = [tf.float16]
        try:
            return bytes(converter.convert())
        except ConverterError as error:
            ops = ", ".join(sorted(set(re.findall(r"'tf\.(\w+)' op", str(error))))) or str(error)[:500]
            raise UserError(f"TFLite's built-in ops cannot hold this model: {ops}. Use another --format.") from None


def _outside_the_network(content: bytes) -> list[str]:
    """The tensors made before the first layer with weights, and from the output layers on.

    Eight bits are too few for raw band values, and for the logits that boxes are decoded from.
    """
    from ai_edge_litert import schema_py_generated as schema

    builtin = schema.BuiltinOperator
    weighted = {builtin.CONV_2D, builtin.DEPTHWISE_CONV_2D, builtin.TRANSPOSE_CONV, builtin.FULLY_CONNECTED}
    model = schema.ModelT.InitFromPackedBuf(content)
    codes = [max(code.builtinCode, code.deprecatedBuiltinCode) for code in model.operatorCodes]
    ops = model.subgraphs[0].operators
    after: set[int] = set()
    before: set[int] = set()
    for op in ops:
        if codes[op.opcodeIndex] in weighted or after.intersection(op.inputs):
            after.update(op.outputs)
    for op in reversed(ops):
        if codes[op.opcodeIndex] in weighted or before.intersection(op.outputs):
            before.update(op.inputs)
    return [
        subgraph.tensors[index].name.decode()
        for number, subgraph in enumerate(model.subgraphs)
        for op in subgraph.operators or ()
        for index in op.outputs
        if number or index not in after or index not in before
    ]


def _to_int8(content: bytes, graph: Graph, count: int) -> bytes:
    # The converter's own int8 takes every op or none. These are its two steps, which can leave some out.
    from tensorflow.lite.python import convert
    from tensorflow.lite.python.optimize import calibrator

    def samples() -> Iterator[list[np.ndarray]]:
        with logs.progress_bar("Calibrating", "image") as bar:
            for image in graph.calibration(count):
                yield [image[None]]
                bar.update()

    calibrated = calibrator.Calibrator(content).calibrate(samples)
    return bytes(convert.mlir_quantize(calibrated, denylisted_nodes=_outside_the_network(content)))


def _tflite_runtime(**model: str | bytes) -> Runtime:
    """From a `model_path` or a `model_content`."""
    import_extra("ai_edge_litert", "tflite")
    from ai_edge_litert.interpreter import Interpreter

    runner: Any = Interpreter(**model, num_threads=environment.usable_cores()).get_signature_runner()

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        rows = [runner(**{INPUT: image[None]}) for image in images]
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    return run


@dataclasses.dataclass
class TfliteOptions:
    quantize: str | None = setting(None, "How the weights are stored; float32 if null.", choices=("float16", "int8"))
    calibration_examples: int = setting(
        _CALIBRATION_EXAMPLES, "How many training images int8 is calibrated on.", minimum=1
    )


@register_export_format("tflite", TfliteOptions)
class Tflite(ExportFormat):
    file, runtime, any_batch = "model.tflite", "LiteRT", False

    def check_options(self, options: TfliteOptions) -> None:
        import_extra("ai_edge_litert", "tflite")
        _require_int8_for_calibration(options)

    def write(self, graph: Graph, path: Path, options: TfliteOptions) -> Runtime | None:
        content = _to_tflite(graph, options.quantize)
        if options.quantize != "int8":
            path.write_bytes(content)
            return None
        path.write_bytes(_to_int8(content, graph, options.calibration_examples))
        return _tflite_runtime(model_content=content)

    def load(self, path: Path) -> Runtime:
        return _tflite_runtime(model_path=str(path))
