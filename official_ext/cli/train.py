"""Train an experiment, or resume a run."""

import contextlib
import shlex
from collections.abc import Sequence

from absl import flags as absl_flags

import official_ext
from official_ext.cli import shared
from official_ext.common import environment
from official_ext.common.errors import UserError

USAGE = "--experiment=NAME [--recipe=NAME] [--config_file=YAML] [--data=PATH] [--model_dir=RUN] [--dry_run]"


def define(flags: shared.Flags) -> None:
    shared.define_experiment(flags)
    shared.define_training_flags(flags)
    text = "Pick the length from a timed trial, so that the whole command takes about this long."
    absl_flags.DEFINE_float("max_minutes", None, text, flag_values=flags)
    text = "The run's directory, or `latest`. A run that is there resumes. The default is a new one under runs/."
    absl_flags.DEFINE_string("model_dir", None, text, flags)
    text = "train_and_eval (the default), train, eval, continuous_eval or train_and_post_eval."
    absl_flags.DEFINE_string("mode", "train_and_eval", text, flags)
    shared.define_runtime(flags)
    text = "Keep no run: show the data, the model, the speed, and the time that the run will take."
    absl_flags.DEFINE_bool("dry_run", False, text, flags)
    shared.define_json(flags)


def run(flags: shared.Flags, arguments: Sequence[str]) -> int:
    shared.expect(arguments)
    if flags.json and not flags.dry_run:
        raise UserError("--json is for --dry_run. For a run's scores, use `official-ext eval RUN --json`.")
    with shared.only_results_on_stdout() if flags.dry_run else contextlib.nullcontext():
        result = official_ext.train(**shared.keywords(flags), started=environment.STARTED)
    if not result.is_chief:
        return 0
    if result.estimate:
        if flags.json:
            shared.print_json(result.estimate.as_dict())
        else:
            print("\n".join(result.estimate.describe()))
        return 0
    if result.step is not None:
        print(f"Best validation, at step {result.step}:")
    if result.evaluation:
        shared.print_scores(result.evaluation)
    imports = [f"--import={name}" for name in flags["import"].value]
    print(
        f"The run is in {result.model_dir}. Next: {shlex.join(['official-ext', 'export', result.model_dir, *imports])}"
    )
    return 0
