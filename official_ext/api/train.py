"""`train`, in each of its modes. This module does not load TensorFlow, which a launcher of workers never needs."""

import functools
import os
import time
from collections.abc import Sequence

from official_ext.common import files
from official_ext.common.arguments import ImageSize, OverrideLayers, Paths, as_list
from official_ext.common.logs import quietly
from official_ext.distribute import cluster_env, launcher
from official_ext.training import callbacks
from official_ext.training.request import TrainRequest, TrainResult


def _run_in_process(
    request: TrainRequest, listeners: Sequence[callbacks.Listener] = (), restart: launcher.Restart | None = None
) -> TrainResult:
    """A launcher names this function to its workers, which it can do without importing TensorFlow."""
    from official_ext.api import train_in_process

    return train_in_process.run(request, listeners, restart)


def _read_restart_policy(request: TrainRequest) -> launcher.RestartPolicy:
    from official_ext.api import train_in_process

    return train_in_process.read_restart_policy(request)


@quietly()
def train(
    experiment: str | None = None,
    *,
    data: files.PathLike | None = None,
    model_dir: files.PathLike | None = None,
    recipe: str | None = None,
    config_file: Paths = (),
    params_override: OverrideLayers = (),
    epochs: float | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    image_size: ImageSize | None = None,
    learning_rate: float | None = None,
    tile_size: int | None = None,
    backbone: str | None = None,
    seed: int | None = None,
    init: files.PathLike | None = None,
    teacher: files.PathLike | None = None,
    unlabelled: files.PathLike | None = None,
    max_minutes: float | None = None,
    mode: str = "train_and_eval",
    strategy: str | None = None,
    workers: int | None = None,
    gin_file: Paths = (),
    gin_params: str | Sequence[str] = (),
    imports: Paths = (),
    listeners: Sequence[callbacks.Listener] = (),
    started: float | None = None,
    dry_run: bool = False,
) -> TrainResult:
    """Trains an experiment, or resumes the run in `model_dir`. The arguments are the command line's flags.

    With neither `experiment` nor `config_file`, the run in `model_dir` goes on with its own settings.

    Args:
        epochs, steps, batch_size, image_size, learning_rate, tile_size, backbone, seed: Short for their keys.
        init: A run or checkpoint to start from. What it learned from is never held out for validation.
        teacher: A run of the same task and classes, which the model learns from beside the labels: distillation.
        unlabelled: A folder of images or videos for the teacher to label. Those of the scored groups are left out.
        max_minutes: Picks the length from a timed trial, so that the call takes about this long. A resume keeps it.
        listeners: Callbacks for this run alone, which hear each event after the registered ones. Where `workers`
            starts processes, they are still called in this one, and `Started` has no task or model.
        started: The `time.monotonic()` from which `elapsed_s` counts; by default now.
        dry_run: Only time the run's parts, for the result's `estimate`. No run is kept, and no callback is called.

    Raises:
        UserError: The config, data or arguments are wrong.
        DivergedError: The loss stopped being finite.
        RankFailedError: Another process of the job died or got stuck, and `runtime.max_restarts` is used up.
        StoppedBySignalError: SIGTERM or Ctrl-C came; the run is saved.
    """
    request = TrainRequest(
        experiment=experiment,
        data=data,
        model_dir=os.fspath(model_dir) if model_dir else None,
        recipe=recipe,
        config_files=as_list(config_file),
        overrides=as_list(params_override),
        short_flags={
            "epochs": epochs,
            "steps": steps,
            "batch_size": batch_size,
            "image_size": image_size,
            "learning_rate": learning_rate,
            "tile_size": tile_size,
            "backbone": backbone,
            "seed": seed,
            "init": init and os.fspath(init),
            "teacher": teacher and os.fspath(teacher),
            "unlabelled": unlabelled and os.fspath(unlabelled),
        },
        max_minutes=max_minutes,
        mode=mode,
        strategy=strategy,
        workers=workers,
        gin_files=as_list(gin_file),
        gin_params=as_list(gin_params),
        imports=[os.fspath(name) for name in as_list(imports)],
        started=time.monotonic() if started is None else started,
        dry_run=dry_run,
    )
    # Where the flags alone settle the processes, the config is left for them to read.
    if strategy in ("horovod", "multi_worker_mirrored") and request.trains:
        is_launcher = not cluster_env.is_launched_process(cluster_env.strategy_for(strategy))
        if is_launcher and isinstance(workers, int) and workers > 0:
            work, relays = functools.partial(_run_in_process, request), callbacks.for_launcher(listeners)
            return launcher.launch_with_restarts(strategy, workers, work, lambda: _read_restart_policy(request), relays)
    return _run_in_process(request, listeners)
