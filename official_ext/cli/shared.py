"""Flags and output that several verbs have."""

import contextlib
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from absl import flags as absl_flags

from official_ext.common import files, logs
from official_ext.common.errors import UserError

if TYPE_CHECKING:
    from official_ext.training.evaluator import Evaluation

Flags: TypeAlias = absl_flags.FlagValues


def define_data(flags: Flags) -> None:
    absl_flags.DEFINE_string("data", None, "A folder or data YAML, or `demo` for a small generated set.", flags)


def define_overrides(flags: Flags) -> None:
    text = "key=value pairs joined by commas, or YAML; applied after the files. Repeatable."
    absl_flags.DEFINE_multi_string("params_override", [], text, flags)


class _NumberOrWord(absl_flags.ArgumentParser):
    def parse(self, argument: str) -> float | str:
        try:
            return float(argument)
        except ValueError:
            return argument


def define_min_score(flags: Flags) -> None:
    text = "The confidence threshold, from 0 to 1. By default it is the run's: the one with the best F1 in validation."
    absl_flags.DEFINE(_NumberOrWord(), "min_score", None, text, flags, absl_flags.ArgumentSerializer())


def define_checkpoint(flags: Flags) -> None:
    absl_flags.DEFINE_string("checkpoint", None, "best, last or a step. The default is the best, if any.", flags)


def define_json(flags: Flags) -> None:
    absl_flags.DEFINE_bool("json", False, "Print one JSON object, alone on standard output.", flags)


def define_experiment(flags: Flags) -> None:
    absl_flags.DEFINE_string("experiment", None, "The experiment; `official-ext list` shows them.", flags)
    absl_flags.DEFINE_string("recipe", None, "One of the experiment's recipes, such as gpu; `list` shows them.", flags)
    absl_flags.DEFINE_multi_string("config_file", [], "YAML laid over the experiment and recipe. Repeatable.", flags)
    define_overrides(flags)
    define_data(flags)


def define_short_flags(flags: Flags) -> None:
    """The short flags that bear on what is read, or chosen from the data."""
    absl_flags.DEFINE_float("epochs", None, "The length of the run, in epochs over the data.", flag_values=flags)
    absl_flags.DEFINE_integer("steps", None, "The length of the run, in optimizer steps.", flag_values=flags)
    absl_flags.DEFINE_integer("batch_size", None, "The global batch size, over all replicas.", flag_values=flags)
    absl_flags.DEFINE_string("image_size", None, "The model's input: one side, as in 320, or HEIGHT,WIDTH.", flags)
    text = "Cut photographs into tiles of this side, at full resolution; for detection and segmentation."
    absl_flags.DEFINE_integer("tile_size", None, text, flag_values=flags)
    absl_flags.DEFINE_string("backbone", None, "A registered backbone, such as resnet or dinov2.", flags)


def define_training_flags(flags: Flags) -> None:
    define_short_flags(flags)
    absl_flags.DEFINE_float("learning_rate", None, "The peak learning rate of the schedule.", flag_values=flags)
    absl_flags.DEFINE_integer("seed", None, "Seeds the initial weights, shuffling and augmentation.", flag_values=flags)
    absl_flags.DEFINE_string("init", None, "A run, or a checkpoint, whose weights to fine-tune.", flags)


def define_runtime(flags: Flags) -> None:
    text = "mirrored, horovod, multi_worker_mirrored or parameter_server."
    absl_flags.DEFINE_string("strategy", None, text, flags)
    absl_flags.DEFINE_integer("workers", None, "Replicas to start on this machine.", 1, flag_values=flags)
    absl_flags.DEFINE_multi_string("gin_file", [], "A gin file. Repeatable.", flags)
    absl_flags.DEFINE_multi_string("gin_params", [], "A gin binding. Repeatable.", flags)


def keywords(flags: Flags, *leave_out: str) -> dict[str, Any]:
    """The flags as keyword arguments of the verb's function."""
    values = {name: flags[name].value for name in flags if name not in ("verbose", "json", *leave_out)}
    return {"imports" if name == "import" else name: value for name, value in values.items()}


def expect(arguments: Sequence[str], *names: str) -> Sequence[str]:
    """Checks that the positional arguments are exactly `names`."""
    if len(arguments) > len(names):
        raise UserError(f"Unexpected argument '{arguments[len(names)]}'. Flags look like --name=value.")
    if len(arguments) < len(names):
        raise UserError(f"{names[len(arguments)]} is missing. See --help.")
    return arguments


def only_results_on_stdout() -> contextlib.AbstractContextManager[Any]:
    """Sends what libraries print in this block to the console's other stream."""
    return contextlib.redirect_stdout(logs.console())


def print_json(value: Any) -> None:
    print(json.dumps(files.plain(value)))


def print_scores(evaluation: "Evaluation") -> None:
    from official_ext.reporting.console import score_lines

    print("\n".join(score_lines(evaluation)))
    if left_out := len(evaluation.metrics) - len(evaluation.metrics_to_show()):
        print(f"  `eval --json` gives the {left_out:,} scores of single classes too.")


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """The first column is aligned left, the others right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        print("  " + "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]))
