"""Trains and exports one run in processes that each die by SIGKILL inside a phase. Prints what each left."""

import json
import os
import signal
import sys
from pathlib import Path

import official_ext
from official_ext.training.checkpoints import Checkpoints
from official_ext.training.evaluator import Evaluator
from official_ext.training.run_directory import RunDirectory
from tests import tiny


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_before_renaming(is_fatal):
    sys.addaudithook(lambda event, paths: event == "os.rename" and is_fatal(*map(Path, paths[:2])) and die())


def die_in_validation():
    Evaluator.eval_reduce = die


TRAPS = {
    "cache writing": lambda: die_before_renaming(lambda source, _: source.suffix == ".partial"),
    "start-up": lambda: die_before_renaming(lambda _, target: target.name == "params.yaml"),
    "validation": die_in_validation,
    "checkpointing": lambda: die_before_renaming(lambda _, target: target.name == "ckpt-4.state.json"),
    "end of training": lambda: None,
    "export": lambda: die_before_renaming(lambda _, target: target.name == "export"),
}


def main(run, settings):
    for phase, set_trap in TRAPS.items():
        # TensorFlow is imported once. It has started no thread yet, so a fork is safe.
        if not (child := os.fork()):
            set_trap()
            if phase == "export":
                official_ext.export(run)
            else:
                official_ext.train("own_task", model_dir=run, params_override=settings, imports=tiny.OWN_TASK)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        validated = [row["step"] for row in RunDirectory(run).read_metrics() if row["split"] == "validation"]
        was_writing = any(run.parent.rglob("*.partial*"))
        print(json.dumps([phase, status, Checkpoints(run).steps(), validated, was_writing]), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
