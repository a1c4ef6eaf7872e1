"""TFLite with built-in ops only, run by LiteRT. Loading needs no TensorFlow."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from official_ext.common import environment, files, logs
from official_ext.common.errors import UserError
from official_ext.serving.formats import INPUT, Graph, Runtime

_OPS = schema.BuiltinOperator
_WEIGHTED = {_OPS.CONV_2D, _OPS.DEPTHWISE_CONV_2D, _OPS.TRANSPOSE_CONV, _OPS.FULLY_CONNECTED}


def _convert(graph: Graph, quantize: str | None) -> bytes:
    import tensorflow as tf
    from tensorflow.lite.python.convert_phase import ConverterError

    root = tf.Module()
    root.weights = list(graph.model.variables)
    with tempfile.TemporaryDirectory() as folder:
        # Only a SavedModel gives the file a signature, and so its outputs their names.
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(root, folder, graph.function(batch=1), options)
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
    model = schema.ModelT.InitFromPackedBuf(content)
    codes = [max(code.builtinCode, code.deprecatedBuiltinCode) for code in model.operatorCodes]
    ops = model.subgraphs[0].operators
    after: set[int] = set()
    before: set[int] = set()
    for op in ops:
        if codes[op.opcodeIndex] in _WEIGHTED or after.intersection(op.inputs):
            after.update(op.outputs)
    for op in reversed(ops):
        if codes[op.opcodeIndex] in _WEIGHTED or before.intersection(op.outputs):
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


def write(graph: Graph, path: Path, quantize: str | None, calibration_examples: int) -> None:
    content = _convert(graph, quantize)
    path.write_bytes(_to_int8(content, graph, calibration_examples) if quantize == "int8" else content)


def load(path: Path) -> Runtime:
    runner: Any = Interpreter(str(path), num_threads=environment.usable_cores()).get_signature_runner()

    def run(images: np.ndarray) -> dict[str, np.ndarray]:
        rows = [runner(**{INPUT: image[None]}) for image in images]
        return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

    return run
