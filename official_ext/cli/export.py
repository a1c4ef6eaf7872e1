"""Write a run's model for serving, checked against the evaluated one."""

from collections.abc import Sequence

from absl import flags as absl_flags

import official_ext
from official_ext.cli import shared

USAGE = "RUN [--export_dir=DIR] [--format=saved_model|tflite|onnx] [--data=PATH]"


def define(flags: shared.Flags) -> None:
    text = "Where to write. The default is RUN/export, or RUN/export-onnx and so on for another format."
    absl_flags.DEFINE_string("export_dir", None, text, flags)
    absl_flags.DEFINE_string("format", "saved_model", "saved_model (the default), tflite, onnx, or a plug-in's.", flags)
    text = "The format's own options, as key=value pairs joined by commas. Repeatable."
    absl_flags.DEFINE_multi_string("options", [], text, flags)
    absl_flags.DEFINE_string("quantize", None, "For tflite: float16, or int8 calibrated on the run's data.", flags)
    text = "How much worse a quantised model's main score may be before the export fails. The default is 0.05."
    absl_flags.DEFINE_float("max_score_drop", 0.05, text, 0, flag_values=flags)
    text = "Write into a folder that holds other files: replace those with the export's names, and keep the rest."
    absl_flags.DEFINE_bool("overwrite", False, text, flags)
    text = "Keys that need no retraining, as key=value: task.nms.* or task.threshold. The export holds them."
    absl_flags.DEFINE_multi_string("params_override", [], text, flags)
    shared.define_data(flags)
    shared.define_checkpoint(flags)
    shared.define_json(flags)


def run(flags: shared.Flags, arguments: Sequence[str]) -> int:
    (location,) = shared.expect(arguments, "RUN")
    with shared.only_results_on_stdout():
        result = official_ext.export(location, **shared.keywords(flags))
    if flags.json:
        shared.print_json({"export_dir": result.export_dir, "check": result.check.as_dict()})
    else:
        print("\n".join([*result.check.describe(), f"Exported to {result.export_dir}"]))
    return 0
