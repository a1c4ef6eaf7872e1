"""The doctor's work with TensorFlow. Each function takes and returns JSON."""

import importlib
import importlib.util
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from official_ext.api.train import train as train_run
from official_ext.common import files
from official_ext.diagnosis import Stage
from official_ext.training.checkpoints import Checkpoints
from official_ext.training.run_directory import RunDirectory

_EXPERIMENT, _STEPS = "vgg16_custom", 8
# Convolutions, pooling, batch norm and dropout. Plain SGD at a low rate keeps rounding errors from growing.
_TINY = {
    "task.data.path": "demo",
    "task.data.demo_examples": 48,
    "task.model.input_size": [32, 32],
    "task.model.backbone": {"type": "resnet", "model_id": 10, "width": 8, "pretrained": None},
    "task.model.dropout": 0.2,
    "task.weight_decay": 0.0,
    "trainer.train_steps": _STEPS,
    "trainer.checkpoint_interval": _STEPS // 2,
    "trainer.validation_interval": 0,
    "trainer.optimizer_config": {
        "optimizer": {"type": "sgd", "sgd": {"momentum": 0.9}},
        "learning_rate": {"type": "constant", "constant": {"learning_rate": 1e-4}},
        "warmup": {"type": None},
        "ema": None,
    },
    "runtime.distribution_strategy": "one_device",
    "runtime.mixed_precision_dtype": None,
    "tracking.report": False,
    "tracking.sample_predictions": 0,
}
_LONGEST_ERROR = 1500


def survey() -> dict[str, Any]:
    build, gpus = tf.sysconfig.get_build_info(), tf.config.list_physical_devices("GPU")
    return {
        "cuda": build.get("cuda_version"),
        "cudnn": build.get("cudnn_version"),
        "built_for": list(build.get("cuda_compute_capabilities", ())),
        "gpus": [tf.config.experimental.get_device_details(gpu) for gpu in gpus],
    }


def horovod() -> dict[str, Any]:
    if importlib.util.find_spec("horovod") is None:
        return {"version": None, "libraries": []}
    hvd = importlib.import_module("horovod.tensorflow")
    libraries = [name for name in ("Gloo", "MPI", "NCCL") if getattr(hvd, f"{name.lower()}_built")()]
    return {"version": importlib.import_module("horovod").__version__, "libraries": libraries}


def _kernels(run: str, step: int) -> np.ndarray:
    reader = tf.train.load_checkpoint(files.glob_safe(Checkpoints(Path(run)).prefix(step)))
    shapes = sorted(reader.get_variable_to_shape_map().items())
    names = [name for name, shape in shapes if name.startswith("model/") and len(shape) > 1 and "SLOT" not in name]
    return np.concatenate([reader.get_tensor(name).ravel() for name in names])


def train(run: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Trains the tiny model. `update` is how its kernels moved in the second half of the run."""
    train_run(_EXPERIMENT, model_dir=run, mode="train", params_override=[_TINY, settings])
    return {
        "losses": [row["training_loss"] for row in RunDirectory(Path(run)).read_metrics()],
        "update": (_kernels(run, _STEPS) - _kernels(run, _STEPS // 2)).tolist(),
    }


def resume(run: str) -> float:
    """Trains the second half again, as after a kill. Returns the largest difference from the unbroken run."""
    again = shutil.copytree(run, f"{run}-resumed", ignore=shutil.ignore_patterns(f"ckpt-{_STEPS}.*"))
    train_run(model_dir=again, mode="train")
    return float(np.abs(_kernels(again, _STEPS) - _kernels(run, _STEPS)).max())


def export(run: str) -> bool:
    """An export checks itself against the evaluated model, and raises if they differ."""
    from official_ext.api.export import export as export_run  # A fault in its imports fails this stage alone.

    export_run(run)
    return True


def outcomes(stages: Iterable[Stage]) -> Iterator[dict[str, Any]]:
    for name, arguments in stages:
        try:
            yield {"value": globals()[name](**arguments)}
        except Exception as error:
            # TensorFlow puts the cause after a long stack.
            yield {"error": f"{type(error).__name__}: {str(error).strip()[-_LONGEST_ERROR:]}"}


def main(stages: str, results: str) -> None:
    with open(results, "w", buffering=1) as file:
        for outcome in outcomes(json.loads(stages)):
            file.write(json.dumps(outcome) + "\n")
