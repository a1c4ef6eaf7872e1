"""The export formats: what each needs, where its model lies, and what it can take."""

import dataclasses
import importlib
import types

from official_ext.common.errors import UserError, import_extra, suggest

INPUT = "inputs"


@dataclasses.dataclass(frozen=True)
class Format:
    """One format. Its module has `write(graph, path)` and `load(path)`, and imports TensorFlow only if it must.

    Attributes:
        file: The model's name in an export directory.
        needs: Modules of the extra that has the format's name: the runtime first, then the converter.
        any_batch: False where the model takes one image a call.
    """

    name: str
    file: str
    runtime: str
    needs: tuple[str, ...] = ()
    quantizations: tuple[str, ...] = ()
    any_batch: bool = True

    def module(self, to_write: bool = False) -> types.ModuleType:
        for name in self.needs if to_write else self.needs[:1]:
            import_extra(name, self.name)
        return importlib.import_module(f"official_ext.serving.{self.name}_format")


FORMATS = {
    each.name: each
    for each in (
        Format("saved_model", "saved_model", "TensorFlow"),
        Format("onnx", "model.onnx", "onnxruntime", ("onnxruntime", "tf2onnx")),
        Format("tflite", "model.tflite", "LiteRT", ("ai_edge_litert",), ("float16", "int8"), any_batch=False),
    )
}


def choose(name: str, quantize: str | None = None) -> Format:
    if name not in FORMATS:
        raise UserError(f"--format: '{name}' is not known. {suggest(name, FORMATS)}")
    options = FORMATS[name].quantizations
    if quantize and not options:
        raise UserError(f"--quantize: the {name} format has no such option. Add --format=tflite.")
    if quantize and quantize not in options:
        raise UserError(f"--quantize: '{quantize}' is not known. {suggest(quantize, options)}")
    return FORMATS[name]
