"""`train --dry_run`: a timed trial in a temporary folder."""

import contextlib
import logging
import math
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from official_ext.common import logs
from official_ext.common.errors import UserError
from official_ext.config import ExperimentConfig, keys
from official_ext.distribute.cluster import Cluster
from official_ext.reporting import console, listeners
from official_ext.training import models, session, timed_trial
from official_ext.training.checkpoints import Checkpoints
from official_ext.training.estimate import Estimate, Timing
from official_ext.training.run_directory import RunDirectory

_HARMFUL_WAIT_SHARE = 0.1


def _stand_in(run: RunDirectory | None, folder: Path) -> RunDirectory:
    """A run in `folder` that resumes as `run` would. Messages give the name of `run`."""
    if run is None:
        return RunDirectory(folder)
    copy, checkpoints = RunDirectory(folder, str(run)), Checkpoints(run.path)
    if checkpoints.steps():
        run.require_run()
        for path in (run.params, run.metadata):
            shutil.copy(path, folder)
        checkpoints.restore_newest(
            lambda step: Checkpoints(folder).copy_from(checkpoints, step, checkpoints.state(step), keep=1)
        )
    return copy


def _summary(prepared: session.Prepared, timing: Timing, earlier_s: float) -> Estimate:
    loop, config, model = prepared.loop, prepared.loop.config, prepared.loop.learner.model
    size, backbone = config.task.train_data.global_batch_size, keys.lookup(config, "task.model.backbone.type")
    parts = timing.of_run(prepared.steps, loop.validation_interval, config.trainer.checkpoint_interval or 0)
    parts["start_and_end"] += earlier_s
    return Estimate(
        experiment=config.experiment,
        devices=loop.cluster.description,
        data=prepared.findings.as_dict() if prepared.findings else None,
        model=type(model).__name__ + (f" on {backbone}" if backbone else ""),
        parameters=model.count_params(),
        trainable_parameters=sum(math.prod(each.shape) for each in model.trainable_variables),
        input_size=prepared.task.input_size,
        precision=config.runtime.mixed_precision_dtype or "float32",
        batch_size=size,
        train_steps=prepared.steps.stop,
        steps=len(prepared.steps),
        input_images_per_second=size / timing.input_s,
        step_images_per_second=size / timing.compute_s,
        images_per_second=size / timing.step_s,
        seconds=sum(parts.values()),
        seconds_by_part=parts,
    )


@models.preserved()
def estimate(
    config: ExperimentConfig,
    run: RunDirectory | None,
    cluster: Cluster,
    mode: str,
    imports: Sequence[str],
    started: float,
) -> Estimate:
    """Every process of the cluster calls this. `run` is where the real run would be; it is only read."""
    earlier_s = time.monotonic() - started
    logs.log.info("A dry run of %s, on %s", config.experiment, cluster.description)
    with contextlib.ExitStack() as stack:

        def make_run() -> RunDirectory:
            return _stand_in(run, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="official-ext-"))))

        # These only write in the run's folder, and their time is part of a run's.
        own = listeners.file_listeners() if cluster.is_chief else []
        prepared = session.prepare(config, cluster.from_chief(make_run), cluster, mode, own, imports, started)
        if not prepared.steps:
            raise UserError(f"{run} has done all its steps, so there is nothing to time. Raise trainer.train_steps.")
        logs.log.info("Timing the input, the step and the rest.")
        with logs.console_from(logging.WARNING):
            timing = timed_trial.measure(prepared)
    if timing.compute_s < (1 - _HARMFUL_WAIT_SHARE) * timing.step_s:
        logs.log.warning("The step will wait for input. %s", console.input_advice(config))
    if not prepared.steps.start:
        listeners.point_to_gpu_recipe(prepared.loop.config)
    return _summary(prepared, timing, earlier_s)
