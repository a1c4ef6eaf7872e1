"""`export`."""

import contextlib
import dataclasses
import os

from official_ext.common import files
from official_ext.common.arguments import OverrideLayers, Paths, as_list
from official_ext.common.errors import UserError
from official_ext.common.logs import log, quietly
from official_ext.inference import overrides
from official_ext.reporting.mlflow_logging import log_export
from official_ext.serving import exporting, formats, output_paths
from official_ext.serving.checking import Check
from official_ext.tasks import catalog
from official_ext.training import remote

DEFAULT_MAX_SCORE_DROP = 0.05


@dataclasses.dataclass(frozen=True)
class ExportResult:
    """Where an export is, and how it compared with the evaluated model."""

    export_dir: str
    check: Check

    def __repr__(self) -> str:
        return "\n".join([f"ExportResult({self.export_dir!r})", *self.check.describe()])


@quietly()
def export(
    run: files.PathLike,
    *,
    export_dir: files.PathLike | None = None,
    format: str = "saved_model",
    quantize: str | None = None,
    max_score_drop: float = DEFAULT_MAX_SCORE_DROP,
    data: files.PathLike | None = None,
    checkpoint: str | int | None = None,
    imports: Paths = (),
    options: OverrideLayers = (),
    overwrite: bool = False,
    params_override: OverrideLayers = (),
) -> ExportResult:
    """Writes a run's model with its pre- and post-processing, after running it against the evaluated one.

    Args:
        export_dir: By default RUN/export, or RUN/export-onnx, RUN/export-tflite-int8 and so on. An earlier,
            unchanged export there is replaced; anything else is refused.
        format: `saved_model`, `onnx`, `tflite`, or one that a plug-in registers.
        quantize: `int8`, which is calibrated on the training data, for `onnx` and `tflite`; or `float16` for `tflite`.
        max_score_drop: How much worse a quantised model's main score may be.
        data: Where the run's data is now. Without any, the check is on generated inputs.
        checkpoint: `best`, `last` or a step; by default the best, where there is one.
        options: The format's own, as a dict or as key=value pairs.
        overwrite: Whether to write into a folder that holds other files. Those with the names of the new
            export's are replaced, and the rest are kept.
        params_override: The keys that need no retraining, such as `task.nms.iou_threshold`. The export holds them,
            and is checked against an evaluation with them.

    Raises:
        UserError: The run, data or arguments are wrong, or the format's extra is not installed.
        ExportCheckError: The export differs from the model. Nothing is written.
    """
    if not max_score_drop >= 0:
        raise UserError(f"--max_score_drop: must be 0 or more, not {max_score_drop}.")
    catalog.register(as_list(imports))
    form = formats.FORMATS.require(format, "--format").part()
    chosen = formats.options_for(format, as_list(options), quantize)
    form.check_options(chosen)
    quantize = getattr(chosen, "quantize", None)
    if max_score_drop != DEFAULT_MAX_SCORE_DROP and not quantize:
        log.warning("--max_score_drop has no effect without --quantize: a float export may differ only by rounding.")
    source = remote.open_run(run)
    name = "-".join(map(str, filter(None, ["export", None if format == "saved_model" else format, quantize])))
    location = os.path.expanduser(export_dir) if export_dir else os.path.join(str(source), name)
    output_paths.require_replaceable(location, overwrite)
    model = overrides.load(source, checkpoint, as_list(params_override), data, reads_files=False)
    log.info("Exporting %s", model.describe())
    check = exporting.export(model, location, format, chosen, max_score_drop, bool(data), overwrite)
    may_hold_others = overwrite and not files.is_remote(location)
    with output_paths.without_others(location) if may_hold_others else contextlib.nullcontext(location) as folder:
        log_export(model.run, model.config, folder, name)
    return ExportResult(location, check)
