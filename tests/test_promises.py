"""The promises, for each kind of task: a new kind joins by registering an experiment."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

import official_ext
from official_ext.config import loading
from official_ext.training import remote, trained
from tests import tiny


def one_experiment_of_each_task():
    """The one for a user's own data where there is one, because other tests share its tiny run."""
    names = sorted(tiny.SHIPPED, key=lambda name: name.endswith("_custom"))
    return sorted({type(loading.default_config(name).task): name for name in names}.values())


pytestmark = pytest.mark.parametrize(
    "experiment",
    [
        *sorted({*one_experiment_of_each_task(), *tiny.ON_CACHED_FEATURES} - {"detect"}),
        # These are on cached features too. On whole images, yolo_custom stands for the task of detect.
        *(name + tiny.IN_TILES for name in ("segment", "detect")),
        pytest.param("own_task", marks=pytest.mark.quick),
    ],
)


@pytest.fixture
def scoring_run(experiment, tiny_run, detector):
    """A run whose scores would move if its predictions did."""
    return (detector if experiment in tiny.DETECTORS else tiny_run)(experiment)


def test_a_broken_run_ends_as_an_unbroken_one(experiment, tiny_run, tmp_path, capsys):
    unbroken = tiny_run(experiment)
    # As a kill just before the last checkpoint leaves it. tests/test_faults.py does the killing itself.
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("ckpt-4.*"))
    official_ext.train(model_dir=tmp_path)
    assert "Resuming at step 2 of 4" in capsys.readouterr().err
    tiny.assert_same_tensors(tmp_path, unbroken)
    tiny.assert_same_tensors(tmp_path / "best", unbroken / "best")
    assert tiny.logged(tmp_path) == tiny.logged(unbroken)


def test_one_score_at_any_batch_size(experiment, scoring_run):
    run = scoring_run
    during_training = tiny.logged(run, "validation")[-1]
    # The run itself used 4, which pads its last batch. A batch larger than the split is the loader's affair.
    for size in (1, 7) if experiment == "own_task" or experiment.endswith(tiny.IN_TILES) else (1,):
        override = f"task.validation_data.global_batch_size={size}"
        metrics = official_ext.evaluate(run, checkpoint="last", params_override=override).metrics
        assert metrics["num_examples"] == 5
        assert metrics == pytest.approx({name: during_training[name] for name in metrics}, abs=1e-4)


def signature_of(export):
    served = tf.saved_model.load(str(export / "saved_model"))

    def serve(image):
        outputs = served.signatures["serving_default"](inputs=tf.constant(image[None]))
        return {name: each.numpy()[0] for name, each in outputs.items()}

    return serve


def test_the_saved_model_gets_the_evaluated_score(experiment, scoring_run, exported, tmp_path):
    run = scoring_run
    if experiment in tiny.DETECTORS:
        official_ext.export(run, export_dir=(export := tmp_path / "export"))
    else:
        export = exported(experiment, "saved_model")
    model = trained.load(remote.open_run(run))
    model.open_data()
    # Tiles are cut and merged outside the graph, by what the export's metadata says.
    tiled = official_ext.load_model(export) if model.task.tiler else None
    serve = (lambda image: tiled.run([image])[0]) if tiled else signature_of(export)
    sums = {"num_examples": 5}
    for example in model.task.dataset["validation"].sample(5):
        for name, value in model.task.measure(example, serve(example["image"])).items():
            sums[name] = sums.get(name, [] if isinstance(value, list) else 0) + value
    scores = {name: value for name, value in model.task.summarize(sums).items() if np.isscalar(value)}
    evaluated = model.state["evaluation"]["metrics"]
    assert max(value for name, value in scores.items() if name != "num_examples") > 0.05
    assert scores == pytest.approx({name: evaluated[name] for name in scores}, abs=2e-3)
