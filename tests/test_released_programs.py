"""Programs written against release 0.1.0 run unchanged. Never edit or regenerate tests/fixtures/programs_0_1/.

Its lists of names and flags, and what its listener heard, were taken from that release.
"""

import functools
import importlib
import inspect
import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from official.core import exp_factory

import official_ext
from official_ext.cli.verbs import VERBS
from official_ext.config import Config
from tests import tiny

PROGRAMS = Path(__file__).parent / "fixtures/programs_0_1"
# CHANGELOG.md has the upgrade step for each.
REMOVED = ("official_ext.data.formats.",)
SHORT = {
    "task.data.path": "demo",
    "task.data.demo_examples": 8,
    "task.train_data.global_batch_size": 4,
    "trainer.train_steps": 2,
    "trainer.validation_interval": 2,
    "trainer.checkpoint_interval": 2,
    "tracking.report": False,
    "tracking.sample_predictions": 0,
}


@pytest.mark.parametrize(
    ("experiment", "program", "output"),
    [("own_task", "own_task.py", "point"), ("icnet_small_backbone", "own_backbone.py", "foreground_probability")],
)
def test_a_program_trains_as_it_did_and_resumes_and_exports(experiment, program, output, tmp_path, monkeypatch):
    monkeypatch.delitem(exp_factory._REGISTERED_CONFIGS, "own_task")  # Today's example has the same name.
    run, imports = tmp_path / "run", PROGRAMS / program
    heard = runpy.run_path(str(PROGRAMS / "listener.py"))["train"](experiment, run, SHORT, imports)
    expected = json.loads((PROGRAMS / "heard.json").read_text())[experiment]
    assert (heard[0][0], heard[-1][0]) == ("started", "ended")
    # Whether a step is saved or validated first is not promised.
    assert sorted(heard) == [
        [pytest.approx(value, abs=5e-3) if isinstance(value, float) else value for value in event]
        for event in sorted(expected)
    ]

    official_ext.train(model_dir=run, params_override="trainer.train_steps=3", mode="train", imports=imports)
    assert tiny.logged(run)[-1]["step"] == 3
    export = official_ext.export(run, imports=imports)
    assert export.check.score["change"] == pytest.approx(0, abs=1e-2)
    assert output in official_ext.load_model(export.export_dir)(np.zeros((20, 30, 3), np.uint8))


def check_name(line):
    """Raises if the name is gone, or a call that was valid no longer is."""
    module, name, arguments = re.fullmatch(r"([\w.]+):([\w.]+)(?:\((.*)\))?", line).groups()
    found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    if arguments is None:
        return
    arguments = arguments.split(", ") if arguments else []
    names = [each.rstrip("=") for each in arguments if each != "*"]
    if inspect.isclass(found) and issubclass(found, Config):
        assert not (gone := set(names) - set(found().as_dict())), f"no keys {gone}"
        return
    signature, positional = inspect.signature(found), names[: [*arguments, "*"].index("*")]
    signature.bind(**dict.fromkeys(names))
    signature.bind(**dict.fromkeys(each for each in arguments if each.isidentifier()))
    bound = signature.bind(*positional).arguments
    assert list(bound) == list(bound.values()), "the order changed"


def test_every_released_name_is_at_its_path_and_takes_its_arguments():
    broken = []
    for line in (PROGRAMS / "names.txt").read_text().splitlines()[1:]:
        if line.startswith(REMOVED):
            continue
        try:
            check_name(line)
        except (ImportError, AttributeError, TypeError, AssertionError) as error:
            broken.append(f"{line}: {error}")
    assert not broken, "\n".join(broken)


def test_every_released_flag_is_there():
    for verb, *flags in map(str.split, (PROGRAMS / "flags.txt").read_text().splitlines()):
        assert set(flags) <= set(VERBS[verb].flags()), verb
