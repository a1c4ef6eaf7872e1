"""The formats that come with the package. Each imports its converter and its runtime only when it is used."""

import dataclasses
from pathlib import Path

from official_ext.common.errors import UserError, import_extra
from official_ext.common.settings import setting
from official_ext.serving.formats import ExportFormat, Graph, Runtime, register_export_format


@dataclasses.dataclass
class SavedModelOptions:
    image_bytes: bool = setting(True, "Whether a model for RGB images also gets the signature for encoded files.")


@register_export_format("saved_model", SavedModelOptions)
class SavedModel(ExportFormat):
    file, runtime = "saved_model", "TensorFlow"

    def write(self, graph: Graph, path: Path, options: SavedModelOptions) -> None:
        from official_ext.serving import saved_model_format

        saved_model_format.write(graph, path, options.image_bytes)

    def load(self, path: Path) -> Runtime:
        from official_ext.serving import saved_model_format

        return saved_model_format.load(path)


@dataclasses.dataclass
class OnnxOptions:
    opset: int = setting(17, "The version of ONNX's operator set.", minimum=13, maximum=18)


@register_export_format("onnx", OnnxOptions)
class Onnx(ExportFormat):
    file, runtime = "model.onnx", "onnxruntime"

    def check_options(self, options: OnnxOptions) -> None:
        import_extra("onnxruntime", "onnx")
        import_extra("tf2onnx", "onnx")

    def write(self, graph: Graph, path: Path, options: OnnxOptions) -> None:
        from official_ext.serving import onnx_format

        onnx_format.write(graph, path, options.opset)

    def load(self, path: Path) -> Runtime:
        import_extra("onnxruntime", "onnx")
        from official_ext.serving import onnx_format

        return onnx_format.load(path)


@dataclasses.dataclass
class TfliteOptions:
    quantize: str | None = setting(None, "How the weights are stored; float32 if null.", choices=("float16", "int8"))
    calibration_examples: int = setting(200, "How many training images int8 is calibrated on.", minimum=1)


@register_export_format("tflite", TfliteOptions)
class Tflite(ExportFormat):
    file, runtime, any_batch = "model.tflite", "LiteRT", False

    def check_options(self, options: TfliteOptions) -> None:
        import_extra("ai_edge_litert", "tflite")
        if options.quantize != "int8" and options.calibration_examples != TfliteOptions.calibration_examples:
            raise UserError("--options: calibration_examples is only for int8. Add --quantize=int8.")

    def write(self, graph: Graph, path: Path, options: TfliteOptions) -> None:
        from official_ext.serving import tflite_format

        tflite_format.write(graph, path, options.quantize, options.calibration_examples)

    def load(self, path: Path) -> Runtime:
        import_extra("ai_edge_litert", "tflite")
        from official_ext.serving import tflite_format

        return tflite_format.load(path)
