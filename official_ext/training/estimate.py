"""What the parts of a run cost, how long it will take, and the length that fits `--max_minutes`."""

import bisect
import contextlib
import dataclasses
from typing import Any

from official_ext.common.errors import UserError
from official_ext.config import ExperimentConfig, auto, keys, length, loading
from official_ext.training.run_directory import RunDirectory


@dataclasses.dataclass(frozen=True)
class Timing:
    """A timed trial's results, in seconds.

    Attributes:
        input_s: Making one global batch, with nothing else running.
        compute_s: One step, less its wait for input.
        step_s: One step as a long run takes it.
        validation_s: One whole validation. None where the run has none, or its size is unknown.
        once_s: What a run pays once: building the model, tracing its steps, and the report.
    """

    input_s: float
    compute_s: float
    step_s: float
    validation_s: float | None
    checkpoint_s: float
    once_s: float

    def of_run(self, steps: range, validation_interval: int, checkpoint_interval: int) -> dict[str, float]:
        """The seconds that a run over `steps` spends on each thing. An interval of 0 means only at the end."""

        def due(interval: int) -> set[int]:
            return (
                {*range(steps.start + interval - steps.start % interval, steps.stop, interval)} if interval else set()
            )

        validations = due(validation_interval) | {steps.stop}
        # A checkpoint is also saved before each validation.
        checkpoints = due(checkpoint_interval) | validations
        return {
            "start_and_end": self.once_s,
            "training": len(steps) * self.step_s,
            "validation": len(validations) * (self.validation_s or 0.0),
            "checkpoints": len(checkpoints) * self.checkpoint_s,
        }


@dataclasses.dataclass(frozen=True)
class Estimate:
    """What `train --dry_run` finds.

    Attributes:
        data: As `check --json` gives it. None for a task that reads its own data.
        input_size: None for a model that takes any size.
        steps: Those still to train, out of `train_steps`.
        input_images_per_second: Of making batches alone.
        step_images_per_second: Of the step alone.
        images_per_second: Of both together, as the run will show it.
        seconds: The whole run, if it does not stop early. `seconds_by_part` adds up to it.
    """

    experiment: str
    devices: str
    data: dict[str, Any] | None
    model: str
    parameters: int
    trainable_parameters: int
    input_size: tuple[int, int] | None
    precision: str
    batch_size: int
    train_steps: int
    steps: int
    input_images_per_second: float
    step_images_per_second: float
    images_per_second: float
    seconds: float
    seconds_by_part: dict[str, float]

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        return "\n".join(self.describe())

    def describe(self) -> list[str]:
        size = " at {} x {}".format(*self.input_size) if self.input_size else ""
        trained = f" ({self.trainable_parameters:,} trainable)" * (self.trainable_parameters != self.parameters)
        left = f", {self.steps:,} still to go" * (self.steps != self.train_steps)
        parts = [f"{name.replace('_', ' ')} {duration(value)}" for name, value in self.seconds_by_part.items() if value]
        return [
            f"Model:   {self.model}{size}, {self.parameters:,} parameters{trained}, in {self.precision}",
            f"Length:  {self.train_steps:,} steps of {self.batch_size} images{left}",
            f"Speed:   {self.images_per_second:,.1f} images/s on {self.devices}",
            f"         the input alone {self.input_images_per_second:,.1f}, the step alone"
            f" {self.step_images_per_second:,.1f}",
            f"Time:    about {duration(self.seconds)}",
            f"         {', '.join(parts)}",
        ]


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s" if seconds >= 1 else "under 1 s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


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
