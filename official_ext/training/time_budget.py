"""`--max_minutes`: the length that fits in a time, and the one that a stored run keeps."""

import bisect
import contextlib
from typing import Any

from official_ext.common.errors import UserError
from official_ext.config import ExperimentConfig, auto, keys, length, loading
from official_ext.training.estimate import Timing
from official_ext.training.run_directory import RunDirectory

# The length of the trial's run, of which only the first steps are taken. No run that is picked is longer.
STAND_IN_STEPS = 10_000_000
METADATA_KEY = "max_minutes"


def seconds_of(config: ExperimentConfig, timing: Timing, steps: int, mode: str) -> float:
    """A run of that length, with the intervals that would follow from it."""
    trainer, derived = config.trainer, length.derived_settings(length.with_settings(config, {auto.STEPS: steps}))
    validation = derived.get("trainer.validation_interval", trainer.validation_interval)
    checkpoint = derived.get("trainer.checkpoint_interval", trainer.checkpoint_interval)
    parts = timing.of_run(range(steps), (validation or 0) if mode == "train_and_eval" else 0, checkpoint or 0)
    return sum(parts.values())


def steps_within(config: ExperimentConfig, timing: Timing, seconds: float, mode: str) -> int:
    """The length of a run that takes up to `seconds`; 0 if there is none."""
    lengths = range(1, min(int(seconds / timing.step_s), STAND_IN_STEPS) + 1)
    return bisect.bisect_right(lengths, seconds, key=lambda steps: seconds_of(config, timing, steps, mode))


def kept_steps(run: RunDirectory, minutes: float) -> int:
    """The length of a run that is resumed."""
    run.require_run()
    metadata = run.read_metadata()
    if metadata.get(METADATA_KEY) != minutes:
        began = f"--max_minutes={metadata[METADATA_KEY]:g}" if METADATA_KEY in metadata else "no such limit"
        raise UserError(
            f"--max_minutes: {run} began with {began}, and keeps its {metadata['train_steps']:,} steps. Make it longer"
            " with --steps, or choose a new --model_dir."
        )
    return int(metadata["train_steps"])


def earlier_choice(
    run: RunDirectory, config: ExperimentConfig, chosen: dict[str, Any], minutes: float
) -> dict[str, Any]:
    """What the same command picked in an attempt that ended before its first checkpoint. Empty if there was none."""
    with contextlib.suppress(UserError):
        if run.read_metadata().get(METADATA_KEY) == minutes:
            stored = loading.build_config(config_files=[run.params])
            picked = {key: keys.lookup(stored, key) for key in (auto.STEPS, *({auto.VIEWS} & chosen.keys()))}
            if keys.differences(stored, length.with_settings(config, {**chosen, **picked})).keys() <= {auto.KEYS}:
                return picked
    return {}
