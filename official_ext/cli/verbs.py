"""The verbs of the command line. Each defines its flags, calls its function in `api/`, and prints the result.

TensorFlow is imported only once a verb runs, so that help is instant.
"""

import contextlib
import dataclasses
import inspect
import json
import shlex
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from absl import flags as absl_flags

import official_ext
from official_ext.cli import completion
from official_ext.common import environment, files, logs
from official_ext.common.errors import UserError, suggest
from official_ext.common.logs import log
from official_ext.diagnosis import Check
from official_ext.distribute import install_horovod
from official_ext.reporting import sweep_summary

if TYPE_CHECKING:
    from official_ext.training.evaluator import Evaluation

Flags: TypeAlias = absl_flags.FlagValues


def _define_data(flags: Flags) -> None:
    absl_flags.DEFINE_string("data", None, "A folder or data YAML, or `demo` for a small generated set.", flags)


def _define_overrides(flags: Flags) -> None:
    text = "key=value pairs joined by commas, or YAML; applied after the files. Repeatable."
    absl_flags.DEFINE_multi_string("params_override", [], text, flags)


class _NumberOrWord(absl_flags.ArgumentParser):
    def parse(self, argument: str) -> float | str:
        try:
            return float(argument)
        except ValueError:
            return argument


def _define_min_score(flags: Flags) -> None:
    text = "The confidence threshold, from 0 to 1. By default it is the run's: the one with the best F1 in validation."
    absl_flags.DEFINE(_NumberOrWord(), "min_score", None, text, flags, absl_flags.ArgumentSerializer())


def _define_checkpoint(flags: Flags) -> None:
    absl_flags.DEFINE_string("checkpoint", None, "best, last or a step. The default is the best, if any.", flags)


def _define_json(flags: Flags) -> None:
    absl_flags.DEFINE_bool("json", False, "Print one JSON object, alone on standard output.", flags)


def _define_experiment(flags: Flags) -> None:
    absl_flags.DEFINE_string("experiment", None, "The experiment; `official-ext list` shows them.", flags)
    absl_flags.DEFINE_string("recipe", None, "One of the experiment's recipes, such as gpu; `list` shows them.", flags)
    absl_flags.DEFINE_multi_string("config_file", [], "YAML laid over the experiment and recipe. Repeatable.", flags)
    _define_overrides(flags)
    _define_data(flags)


def _define_short_flags(flags: Flags) -> None:
    """The short flags that bear on what is read, or chosen from the data."""
    absl_flags.DEFINE_float("epochs", None, "The length of the run, in epochs over the data.", flag_values=flags)
    absl_flags.DEFINE_integer("steps", None, "The length of the run, in optimizer steps.", flag_values=flags)
    absl_flags.DEFINE_integer("batch_size", None, "The global batch size, over all replicas.", flag_values=flags)
    absl_flags.DEFINE_string("image_size", None, "The model's input: one side, as in 320, or HEIGHT,WIDTH.", flags)
    text = "Cut photographs into tiles of this side, at full resolution; for detection and segmentation."
    absl_flags.DEFINE_integer("tile_size", None, text, flag_values=flags)
    absl_flags.DEFINE_string("backbone", None, "A registered backbone, such as resnet or dinov2.", flags)


def _define_training_flags(flags: Flags) -> None:
    _define_short_flags(flags)
    absl_flags.DEFINE_float("learning_rate", None, "The peak learning rate of the schedule.", flag_values=flags)
    absl_flags.DEFINE_integer("seed", None, "Seeds the initial weights, shuffling and augmentation.", flag_values=flags)
    absl_flags.DEFINE_string("init", None, "A run, or a checkpoint, whose weights to fine-tune.", flags)
    absl_flags.DEFINE_string("teacher", None, "A run to learn from, beside the labels: knowledge distillation.", flags)
    absl_flags.DEFINE_string("unlabelled", None, "A folder of images or videos for the teacher to label.", flags)


def _define_runtime(flags: Flags) -> None:
    text = "mirrored, horovod, multi_worker_mirrored or parameter_server."
    absl_flags.DEFINE_string("strategy", None, text, flags)
    absl_flags.DEFINE_integer("workers", None, "Replicas to start on this machine.", 1, flag_values=flags)
    absl_flags.DEFINE_multi_string("gin_file", [], "A gin file. Repeatable.", flags)
    absl_flags.DEFINE_multi_string("gin_params", [], "A gin binding. Repeatable.", flags)


def _keywords(flags: Flags, *leave_out: str) -> dict[str, Any]:
    """The flags as keyword arguments of the verb's function."""
    values = {name: flags[name].value for name in flags if name not in ("verbose", "json", *leave_out)}
    return {"imports" if name == "import" else name: value for name, value in values.items()}


def _expect(arguments: Sequence[str], *names: str) -> Sequence[str]:
    """Checks that the positional arguments are exactly `names`."""
    if len(arguments) > len(names):
        raise UserError(f"Unexpected argument '{arguments[len(names)]}'. Flags look like --name=value.")
    if len(arguments) < len(names):
        raise UserError(f"{names[len(arguments)]} is missing. See --help.")
    return arguments


def _only_results_on_stdout() -> contextlib.AbstractContextManager[Any]:
    """Sends what libraries print in this block to the console's other stream."""
    return contextlib.redirect_stdout(logs.console())


def _print_json(value: Any) -> None:
    print(json.dumps(files.plain(value)))


def _print_scores(evaluation: "Evaluation") -> None:
    from official_ext.reporting.console import score_lines

    print("\n".join(score_lines(evaluation)))
    if left_out := len(evaluation.metrics) - len(evaluation.metrics_to_show()):
        print(f"  `eval --json` gives the {left_out:,} scores of single classes too.")


def _print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """The first column is aligned left, the others right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        print("  " + "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]))


_MOST_CLASS_ROWS = 100
_MOST_CLASSES_IN_A_MATRIX = 12
_STATUS_WIDTH, _NAME_WIDTH = 9, 28

# Takes the parsed flags and the positional arguments, and may return an exit status.
_Run = Callable[[Flags, Sequence[str]], int | None]


@dataclasses.dataclass(frozen=True)
class Verb:
    """`usage` is what follows the verb's name in its usage line."""

    summary: str
    usage: str
    define_flags: Callable[[Flags], None]
    run: _Run

    def flags(self) -> Flags:
        """A new, unparsed set: its own, and the two that every verb has."""
        flags = absl_flags.FlagValues()
        self.define_flags(flags)
        text = "A module or .py file that registers tasks or other parts. Repeatable."
        absl_flags.DEFINE_multi_string("import", [], text, flags)
        text = "Leave TensorFlow's own messages on standard error, and show a plug-in's error with its whole traceback."
        absl_flags.DEFINE_bool("verbose", False, text, flags)
        return flags


VERBS: dict[str, Verb] = {}


def _verb(name: str, usage: str, define_flags: Callable[[Flags], None]) -> Callable[[_Run], _Run]:
    """Adds a function to VERBS. Its docstring is the verb's line in --help."""

    def add(run: _Run) -> _Run:
        VERBS[name] = Verb(inspect.getdoc(run) or "", usage, define_flags, run)
        return run

    return add


def _print_result(flags: Flags, as_json: Any, as_text: object) -> None:
    print(json.dumps(files.plain(as_json)) if flags.json else as_text)


def _require_output(flags: Flags) -> None:
    if not flags.output:
        raise UserError("--output is missing. Name a folder for the results.")


def _ignore_imports(flags: Flags, verb: str, advice: str = "") -> None:
    if flags["import"].value:
        log.warning("--import has no effect on %s.%s", verb, advice)


def _train_flags(flags: Flags) -> None:
    _define_experiment(flags)
    _define_training_flags(flags)
    text = "Pick the number of steps from a timed trial, so that the whole command takes about this long."
    absl_flags.DEFINE_float("max_minutes", None, text, flag_values=flags)
    text = "The run's directory, or `latest`. A run that is there resumes. The default is a new one under runs/."
    absl_flags.DEFINE_string("model_dir", None, text, flags)
    text = "train_and_eval (the default), train, eval, continuous_eval or train_and_post_eval."
    absl_flags.DEFINE_string("mode", "train_and_eval", text, flags)
    _define_runtime(flags)
    text = "Keep no run: show the data, the model, the speed, and the time that the run will take."
    absl_flags.DEFINE_bool("dry_run", False, text, flags)
    _define_json(flags)


@_verb(
    "train",
    "--experiment=NAME [--recipe=NAME] [--config_file=YAML] [--data=PATH] [--model_dir=RUN] [--dry_run]",
    _train_flags,
)
def _train(flags: Flags, arguments: Sequence[str]) -> None:
    """Train an experiment, or resume a run."""
    _expect(arguments)
    if flags.json and not flags.dry_run:
        raise UserError("--json is for --dry_run. For a run's scores, use `official-ext eval RUN --json`.")
    with _only_results_on_stdout() if flags.dry_run else contextlib.nullcontext():
        result = official_ext.train(**_keywords(flags), started=environment.STARTED)
    if not result.is_chief:
        return
    if result.estimate:
        _print_result(flags, result.estimate.as_dict(), "\n".join(result.estimate.describe()))
        return
    if result.step is not None:
        print(f"Best validation, at step {result.step}:")
    if result.evaluation:
        _print_scores(result.evaluation)
    imports = [f"--import={name}" for name in flags["import"].value]
    print(
        f"The run is in {result.model_dir}. Next: {shlex.join(['official-ext', 'export', result.model_dir, *imports])}"
    )


def _list_experiments_flags(flags: Flags) -> None:
    absl_flags.DEFINE_string("experiment", None, "Describe each recipe of this experiment.", flags)
    absl_flags.DEFINE_bool("model_garden", False, "Also list Model Garden's own vision experiments.", flags)


def _print_recipes(experiment: str, imports: Sequence[str]) -> None:
    recipes = official_ext.list_recipes(experiment, imports)
    if not recipes:
        print(f"{experiment} has no recipes. `official-ext config --experiment={experiment}` prints its defaults.")
    width = max(map(len, recipes), default=0) + 2
    for name, summary in recipes.items():
        print(textwrap.fill(f"{name:<{width}}{summary}", 120, subsequent_indent=" " * width))


@_verb("list", "[--experiment=NAME | --model_garden]", _list_experiments_flags)
def _list_experiments(flags: Flags, arguments: Sequence[str]) -> None:
    """List the experiments and their recipes."""
    _expect(arguments)
    if flags.experiment:
        if flags.model_garden:
            raise UserError("Give --experiment or --model_garden, not both.")
        _print_recipes(flags.experiment, flags["import"].value)
        return
    experiments = official_ext.list_experiments(**_keywords(flags, "experiment"))
    width = max(map(len, experiments))
    for name, summary in experiments.items():
        recipes = ", ".join(official_ext.list_recipes(name))
        print(f"{name:<{width}}  {summary}{f'  [{recipes}]' if recipes else ''}".rstrip())
    print("\nIn brackets: the names for --recipe. `official-ext list --experiment=NAME` describes them.")
    if not flags.model_garden:
        print("Model Garden's experiments (official.vision) work by name too: `official-ext list --model_garden`.")


def _config_flags(flags: Flags) -> None:
    _define_experiment(flags)
    _define_training_flags(flags)
    _define_runtime(flags)


@_verb(
    "config", "--experiment=NAME [--recipe=NAME] [--config_file=YAML] [--params_override=KEY=VALUE,...]", _config_flags
)
def _config(flags: Flags, arguments: Sequence[str]) -> None:
    """Print the resolved config as YAML."""
    _expect(arguments)
    with _only_results_on_stdout():
        from official_ext.api import experiments

        config = experiments.load_config(**_keywords(flags))
    print(experiments.config_as_yaml(config), end="")


def _check_flags(flags: Flags) -> None:
    _define_experiment(flags)
    _define_short_flags(flags)
    _define_json(flags)


@_verb("check", "--experiment=NAME --data=PATH [--json]", _check_flags)
def _check(flags: Flags, arguments: Sequence[str]) -> None:
    """Read a data set, say what is in it, and list every problem."""
    _expect(arguments)
    with _only_results_on_stdout():
        from official_ext.data.checks import problem_list

        findings = official_ext.check(**_keywords(flags))
    if flags.json:
        _print_json(findings.as_dict())
    else:
        print("\n".join(findings.describe()))
        if shown := findings.classes[:_MOST_CLASS_ROWS]:
            columns = {name: split.class_counts for name, split in findings.splits.items()}
            _print_table(
                ["class", *columns],
                [[name, *(counts[name] for counts in columns.values())] for name in shown],
            )
    for warning in findings.warnings:
        log.warning(warning)
    if findings.problems:
        raise UserError(problem_list(findings.problems))
    log.info("No problems found.")


def _evaluate_flags(flags: Flags) -> None:
    _define_data(flags)
    absl_flags.DEFINE_string("split", None, "train, validation (the default) or test.", flags)
    text = "A folder for examples.csv (each example's result) and scores.json (confidence intervals and curves)."
    absl_flags.DEFINE_string("output", None, text, flags)
    text = "Replace files in --output that `eval` did not write, or that changed since."
    absl_flags.DEFINE_bool("overwrite", False, text, flags)
    _define_min_score(flags)
    _define_checkpoint(flags)
    _define_overrides(flags)
    _define_json(flags)


def _print_matrix(details: Mapping[str, Any]) -> None:
    from official_ext.evaluation import confusion

    matrix, classes = details.get("confusion_matrix"), details.get("classes")
    if matrix and classes and len(classes) <= _MOST_CLASSES_IN_A_MATRIX:
        rows, columns = confusion.labels_of(details, classes)
        print("\n  Boxes at min_score, matched at IoU 0.5:" if rows != columns else "")
        cells = [[name, *row] for name, row in zip(rows, matrix, strict=True)]
        _print_table(["truth \\ predicted", *columns], cells)


@_verb("eval", "RUN [--data=PATH] [--split=NAME] [--min_score=X] [--output=DIR] [--json]", _evaluate_flags)
def _evaluate(flags: Flags, arguments: Sequence[str]) -> None:
    """Score a run on its validation split, or on other data."""
    (location,) = _expect(arguments, "RUN")
    with _only_results_on_stdout():
        evaluation = official_ext.evaluate(location, **_keywords(flags))
    if flags.json:
        _print_json(evaluation.summary())
        return
    _print_scores(evaluation)
    _print_matrix(evaluation.details)


def _audit_flags(flags: Flags) -> None:
    absl_flags.DEFINE_string("output", None, "The folder for suspects.csv, duplicates.csv and the page.", flags)
    _define_data(flags)
    absl_flags.DEFINE_string("split", None, "train, validation (the default) or test.", flags)
    absl_flags.DEFINE_integer("top", 60, "How many suspects the page shows; 60 by default.", flag_values=flags)
    text = "Look for the split's images in the other splits. --noduplicates saves reading those."
    absl_flags.DEFINE_bool("duplicates", True, text, flags)
    text = "Replace files in --output that `audit` did not write, or that changed since."
    absl_flags.DEFINE_bool("overwrite", False, text, flags)
    _define_checkpoint(flags)
    _define_overrides(flags)
    _define_json(flags)


@_verb("audit", "RUN --output=DIR [--data=PATH] [--split=NAME]", _audit_flags)
def _audit(flags: Flags, arguments: Sequence[str]) -> None:
    """Rank a split's labels by how likely they are wrong, and find near-duplicates."""
    (location,) = _expect(arguments, "RUN")
    _require_output(flags)
    with _only_results_on_stdout():
        result = official_ext.audit(location, **_keywords(flags))
    _print_result(flags, result.as_dict(), result)


def _export_flags(flags: Flags) -> None:
    text = "Where to write. The default is RUN/export, or RUN/export-onnx and so on for another format."
    absl_flags.DEFINE_string("export_dir", None, text, flags)
    absl_flags.DEFINE_string("format", "saved_model", "saved_model (the default), tflite, onnx, or a plug-in's.", flags)
    text = "The format's own options, as key=value pairs joined by commas. Repeatable."
    absl_flags.DEFINE_multi_string("options", [], text, flags)
    text = (
        "Post-training quantization, for onnx or tflite: int8, calibrated on the run's data. For tflite also float16."
    )
    absl_flags.DEFINE_string("quantize", None, text, flags)
    text = "How much worse a quantised model's main score may be before the export fails. The default is 0.05."
    absl_flags.DEFINE_float("max_score_drop", 0.05, text, 0, flag_values=flags)
    text = "Write into a folder that holds other files: replace those with the export's names, and keep the rest."
    absl_flags.DEFINE_bool("overwrite", False, text, flags)
    text = "Keys that need no retraining, as key=value: task.nms.* (NMS) or task.threshold. The export holds them."
    absl_flags.DEFINE_multi_string("params_override", [], text, flags)
    _define_data(flags)
    _define_checkpoint(flags)
    _define_json(flags)


@_verb("export", "RUN [--export_dir=DIR] [--format=saved_model|tflite|onnx] [--data=PATH]", _export_flags)
def _export(flags: Flags, arguments: Sequence[str]) -> None:
    """Write a run's model for serving, checked against the evaluated one."""
    (location,) = _expect(arguments, "RUN")
    with _only_results_on_stdout():
        result = official_ext.export(location, **_keywords(flags))
    _print_result(
        flags,
        {"export_dir": result.export_dir, "check": result.check.as_dict()},
        "\n".join([*result.check.describe(), f"Exported to {result.export_dir}"]),
    )


def _define_prediction(flags: Flags) -> None:
    """What `predict` and `serve` share."""
    _define_min_score(flags)
    text = "Cut images into tiles of this side. The default is the run's, or for rasters 512."
    absl_flags.DEFINE_integer("tile_size", None, text, flag_values=flags)
    text = "The most images that the model takes at once; 16 by default."
    absl_flags.DEFINE_integer("batch_size", 16, text, flag_values=flags)
    text = "Keys that need no retraining, as key=value: task.nms.*, task.threshold, or a raster's task.scale and so on."
    absl_flags.DEFINE_multi_string("params_override", [], text, flags)
    _define_checkpoint(flags)


def _predict_flags(flags: Flags) -> None:
    absl_flags.DEFINE_string("output", None, "The folder for the results.", flags)
    _define_prediction(flags)
    text = "coco, yolo, voc, dota, label_studio or deeplabcut: --output becomes pre-labels, the least certain first."
    absl_flags.DEFINE_string("labels", None, f"{text} With --track: cvat.", flags)
    text = "Give a detector's objects ids that last through each video, or each folder of frames."
    absl_flags.DEFINE_bool("track", False, text, flags)
    text = "x1,y1,x2,y2 in pixels: track, and count the objects that cross this line. Repeatable."
    absl_flags.DEFINE_multi_string("line", [], text, flags)
    text = "For tracking, the frames a second. The default is a video's own, and 10 for a folder."
    absl_flags.DEFINE_float("frame_rate", None, text, flag_values=flags)
    text = "Of a video or an animation, predict every N-th frame; 1 by default."
    absl_flags.DEFINE_integer("frame_stride", 1, text, flag_values=flags)
    absl_flags.DEFINE_bool("pictures", True, "Draw overlays and boxes. --nopictures saves the time.", flags)
    text = "Replace files in --output that `predict` did not write, or that changed since. Never an input."
    absl_flags.DEFINE_bool("overwrite", False, text, flags)
    _define_json(flags)


@_verb(
    "predict",
    "RUN_OR_EXPORT INPUT... --output=DIR [--min_score=X] [--tile_size=N] [--track] [--line=LINE] [--labels=FORMAT]",
    _predict_flags,
)
def _predict(flags: Flags, arguments: Sequence[str]) -> int:
    """Run a model on images, videos or rasters, and write its results."""
    location, _ = _expect(arguments[:2], "RUN_OR_EXPORT", "INPUT")
    _require_output(flags)
    with _only_results_on_stdout():
        result = official_ext.predict(location, arguments[1:], **_keywords(flags))
    if flags.json:
        _print_json(result.as_dict())
    else:
        frames = f" ({result.frames:,} frames)" if result.frames else ""
        print(f"Predicted {result.count} of {result.count + len(result.problems)} inputs{frames} into {result.output}")
        if flags.track or flags.line:
            from official_ext.inference.tracking import tracker

            print(f"Tracks: {result.tracks:,}")
            for index, (line, counts) in enumerate(zip(flags.line, result.crossings, strict=True)):
                print(f"Line {index} ({line}): {tracker.describe(counts)}")
        if result.least_certain:
            print("Label these first; uncertainty.csv ranks them all:", *result.least_certain, sep="\n  ")
    return UserError.exit_status if result.problems else 0


def _serve_flags(flags: Flags) -> None:
    text = "The address to listen on; 127.0.0.1 by default. Any but loopback needs a token."
    absl_flags.DEFINE_string("host", "127.0.0.1", text, flags)
    absl_flags.DEFINE_integer("port", 8000, "8000 by default; 0 picks a free one.", flag_values=flags)
    text = (
        "A file with the token that clients must send. By default the token is in OFFICIAL_EXT_TOKEN, if that is set."
    )
    absl_flags.DEFINE_string("token_file", None, text, flags)
    _define_prediction(flags)
    text = "The most bytes in a request's body; 32 MiB by default."
    absl_flags.DEFINE_integer("max_bytes", 32 << 20, text, flag_values=flags)
    text = "The most pixels in an image; 40 million by default."
    absl_flags.DEFINE_integer("max_pixels", 40_000_000, text, flag_values=flags)
    text = "The most requests that wait or run; 32 by default. Further ones get 503."
    absl_flags.DEFINE_integer("max_queue", 32, text, flag_values=flags)
    text = "The seconds that a client has to send its headers, to send its body, and to take its answer; 30 by default."
    absl_flags.DEFINE_float("timeout", 30, text, flag_values=flags)


@_verb("serve", "RUN_OR_EXPORT [--host=ADDRESS] [--port=N] [--token_file=FILE] [--min_score=X]", _serve_flags)
def _serve(flags: Flags, arguments: Sequence[str]) -> None:
    """Answer HTTP requests with a model's predictions."""
    (location,) = _expect(arguments, "RUN_OR_EXPORT")
    official_ext.serve(location, **_keywords(flags))


def _tune_flags(flags: Flags) -> None:
    text = "The sweep's directory. A sweep that is there resumes. The default is a new one under runs/."
    absl_flags.DEFINE_string("model_dir", None, text, flags)
    _define_data(flags)
    _define_overrides(flags)
    absl_flags.DEFINE_integer("trials", None, "The number of trials, in place of the file's.", 1, flag_values=flags)
    absl_flags.DEFINE_string("strategy", None, "Each trial's strategy, in place of the file's.", flags)
    absl_flags.DEFINE_integer("workers", None, "Each trial's replicas, in place of the file's.", 1, flag_values=flags)


def _print_trials(summary: sweep_summary.SweepSummary) -> None:
    names = sweep_summary.short_names(list(summary.space))
    rows = [
        [
            trial.number,
            trial.state,
            "-" if trial.score is None else f"{trial.score:.4f}",
            *(sweep_summary.format_setting(trial.settings[key]) if key in trial.settings else "-" for key in names),
        ]
        for trial in summary.ranked()
    ]
    _print_table(["trial", "state", summary.metric, *names.values()], rows)


@_verb("tune", "SWEEP.yaml --model_dir=DIR [--data=PATH]", _tune_flags)
def _tune(flags: Flags, arguments: Sequence[str]) -> None:
    """Search for good hyperparameters, as a sweep file describes."""
    (sweep,) = _expect(arguments, "SWEEP.yaml")
    with _only_results_on_stdout():
        result = official_ext.tune(sweep, **_keywords(flags))
    _print_trials(result.summary)
    print(f"To train the best settings: {shlex.join(result.summary.train_command(Path(result.model_dir)))}")


def _report_flags(flags: Flags) -> None:
    text = "The default is report.html in the run or sweep, or comparison.html here for several runs."
    absl_flags.DEFINE_string("output", None, text, flags)
    absl_flags.DEFINE_string("data", None, "Where the run's data is now, if it has moved.", flags)
    absl_flags.DEFINE_bool("overwrite", False, "Replace the output even if it is not one of our reports.", flags)


@_verb("report", "RUN... [--output=FILE] [--overwrite]", _report_flags)
def _report(flags: Flags, arguments: Sequence[str]) -> None:
    """Write the HTML report of a run, of a sweep, or of several runs side by side."""
    _expect(arguments[:1], "RUN")
    with _only_results_on_stdout():
        path = official_ext.report(list(arguments), **_keywords(flags))
    print(path)


@_verb("runs", "[DIR] [--json]", _define_json)
def _list_runs(flags: Flags, arguments: Sequence[str]) -> None:
    """List the runs in a folder, with their state and best score."""
    _expect(arguments[1:])
    _ignore_imports(flags, "runs")
    runs = official_ext.list_runs(*arguments)
    _print_result(
        flags,
        {"runs": [dataclasses.asdict(each) for each in runs]},
        runs or f"No runs in {arguments[0] if arguments else 'runs/'}.",
    )
    for each in runs:
        if each.problem:
            log.warning("%s", each.problem)


def _print_check(check: Check) -> None:
    text = check.detail + (f"\nFix: {check.fix}" if check.fix else "")
    indented = textwrap.indent(text, " " * (_STATUS_WIDTH + _NAME_WIDTH)).lstrip()
    print(f"{check.status:<{_STATUS_WIDTH}}{check.name:<{_NAME_WIDTH}}{indented}", flush=True)


@_verb("doctor", "[--json]", _define_json)
def _doctor(flags: Flags, arguments: Sequence[str]) -> int:
    """Test this machine: its libraries and devices, and a tiny training on them."""
    _expect(arguments)
    _ignore_imports(flags, "doctor", " To try a task of your own, use `train --dry_run`.")
    log.info("Testing this machine, which takes about a minute.")
    diagnosis = official_ext.doctor() if flags.json else official_ext.doctor(on_check=_print_check)
    if flags.json:
        _print_json(diagnosis.as_dict())
    if failed := [check.name for check in diagnosis.checks if check.status == "failed"]:
        log.error("Failed: %s.", ", ".join(failed))
        return 1
    log.info("This machine can train, resume and export.")
    return 0


@_verb("completion", "bash|zsh|fish", lambda flags: None)
def _completion(flags: Flags, arguments: Sequence[str]) -> None:
    """Print the script that completes this command in a shell."""
    (shell,) = _expect(arguments, "The shell's name")
    if shell not in completion.SHELLS:
        raise UserError(f"There is no completion for '{shell}'. {suggest(shell, completion.SHELLS)}")
    _ignore_imports(flags, "completion")
    print(completion.script(shell))


def _install_horovod_flags(flags: Flags) -> None:
    absl_flags.DEFINE_bool("force", False, "Build it again, even if it is installed.", flags)


@_verb("install-horovod", "[--force]", _install_horovod_flags)
def _install_horovod(flags: Flags, arguments: Sequence[str]) -> None:
    """Build Horovod for this TensorFlow, and install it."""
    _expect(arguments)
    _ignore_imports(flags, "install-horovod")
    install_horovod.install(force=flags.force)
