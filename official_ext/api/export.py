"""`export`."""

import dataclasses
import os

from official_ext.common import files
from official_ext.common.arguments import Paths, as_list
from official_ext.common.logs import log
from official_ext.reporting.mlflow.tracking import log_export
from official_ext.serving import exporting, formats
from official_ext.serving.checking import Check
from official_ext.tasks import catalog
from official_ext.training import remote, trained


@dataclasses.dataclass(frozen=True)
class ExportResult:
    """Where an export is, and how it compared with the evaluated model."""

    export_dir: str
    check: Check


def export(
    run: files.PathLike,
    *,
    export_dir: files.PathLike | None = None,
    format: str = "saved_model",
    quantize: str | None = None,
    max_score_drop: float = 0.05,
    data: files.PathLike | None = None,
    checkpoint: str | int | None = None,
    imports: Paths = (),
) -> ExportResult:
    """Writes a run's model with its pre- and post-processing, after running it against the evaluated one.

    Args:
        export_dir: By default RUN/export, or RUN/export-onnx, RUN/export-tflite-int8 and so on. An earlier
            export there is replaced; anything else is refused.
        format: `saved_model`, `onnx` or `tflite`.
        quantize: For `tflite`: `float16`, or `int8`, which is calibrated on the training data.
        max_score_drop: How much worse a quantised model's main score may be.
        data: Where the run's data is now. Without any, the check is on generated inputs.
        checkpoint: `best`, `last` or a step; by default the best, where there is one.

    Raises:
        UserError: The run, data or arguments are wrong, or the format's extra is not installed.
        ExportCheckError: The export differs from the model. Nothing is written.
    """
    form = formats.choose(format, quantize)
    form.module(to_write=True)
    catalog.register(as_list(imports))
    model = trained.load(remote.open_run(run), checkpoint, data)
    name = "-".join(filter(None, ["export", None if format == "saved_model" else format, quantize]))
    location = os.path.expanduser(export_dir) if export_dir else os.path.join(str(model.run), name)
    log.info("Exporting %s", model.describe())
    check = exporting.export(model, location, form, quantize, max_score_drop, bool(data))
    log_export(model.run, model.config, location, name)
    return ExportResult(location, check)
