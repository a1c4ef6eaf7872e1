"""Reports, as a browser shows them."""

import base64
import dataclasses
import io
import json
import shlex
import shutil

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from official.core import base_task, config_definitions, exp_factory, task_factory
from PIL import Image
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import official_ext
from official_ext import cli
from official_ext.common.errors import DivergedError
from official_ext.reporting import samples
from official_ext.reporting.report import pages
from official_ext.reporting.sweep_summary import SweepSummary, TrialSummary
from official_ext.training import callbacks, trained
from official_ext.training.run_directory import RunDirectory
from tests import tiny

pytestmark = pytest.mark.slow

CLASSES = ["<b>x</b>", "$a_{b$", '"><script>throw 1</script>', "_猫"]
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browse():
    """Opens a file in Chromium, and insists that it needs nothing else and that all its pictures decode."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "These tests need Chromium on PATH."
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program, args=QUIET).new_context(offline=True).new_page()
        trouble, requested = [], []
        for event in ("pageerror", "requestfailed", "console", "dialog"):
            page.on(event, lambda what: trouble.append(str(what)))
        page.on("request", lambda request: requested.append(request.url))

        def open_file(path):
            requested.clear()
            page.goto(path.as_uri())
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
            assert not trouble
            assert [url for url in requested if not url.startswith("data:")] == [path.as_uri()]
            assert not page.locator("script").count()
            return page

        yield open_file


@pytest.fixture(scope="module")
def odd_run(tmp_path_factory):
    """A run with odd names, whose best checkpoint is not its last: the worse loss counts as the better."""
    folder = tmp_path_factory.mktemp("odd") / "it's <i>a run"
    tiny.train(
        "fcn_land_cover",
        folder,
        task__data__classes=CLASSES,
        trainer__best_checkpoint_eval_metric="validation_loss",
        trainer__best_checkpoint_metric_comp="higher",
        tracking__report=True,
        tracking__sample_predictions=2,
    )
    return folder


def rows_of(folder, split):
    return [row for row in RunDirectory(folder).read_metrics() if row["split"] == split]


def sections(page):
    return page.eval_on_selector_all("section[id]", "all => all.map(each => each.id)")


def sources(page, selector):
    return page.eval_on_selector_all(selector, "all => all.map(each => each.src)")


def decoded(source):
    return base64.b64decode(source.partition(",")[2])


def edit_best(folder, change):
    (path,) = (folder / "best").glob("*.state.json")
    stored = json.loads(path.read_text())
    change(stored["state"]["evaluation"])
    path.write_text(json.dumps(stored))


def test_a_run_ends_with_a_report_that_opens_with_its_score_checkpoint_and_command(odd_run, browse):
    page = browse(odd_run / "report.html")
    best = max(rows_of(odd_run, "validation"), key=lambda row: row["validation_loss"])
    assert page.inner_text(".headline > b") == f"{best['validation_loss']:.4f}"
    assert f"{odd_run}/best/ckpt-{best['step']}" in page.inner_text("#summary")
    assert shlex.split(page.inner_text(".command")) == ["official-ext", "train", f"--config_file={odd_run}/params.yaml"]
    assert sections(page) == ["summary", "curves", "classes", "errors", "predictions", "batch", "model", "settings"]
    titles = set(page.locator("#curves figcaption").all_inner_texts())
    assert {"loss", "loss/main", "mean_iou", "accuracy", "learning rate", "images/s"} <= titles


def test_class_names_stay_text(odd_run, browse):
    page = browse(odd_run / "report.html")
    assert page.locator("#classes td:first-child").all_inner_texts() == CLASSES
    assert page.locator(".matrix tr:first-child span").all_inner_texts() == CLASSES
    assert "<b>x</b>" in page.inner_text("#predictions")
    assert "it's <i>a run" in page.inner_text("h1")
    assert not page.locator("b:text-is('x')").count()


def test_the_tables_hold_the_best_validations_figures(odd_run, browse):
    page = browse(odd_run / "report.html")
    evaluation = official_ext.evaluate(odd_run)
    cells = page.eval_on_selector_all(".matrix td", "all => all.map(each => +each.title.replaceAll(',', ''))")
    assert cells == np.ravel(evaluation.details["confusion_matrix"]).tolist()
    ious = page.locator("#classes td:nth-child(4)").all_inner_texts()
    assert [text.split()[0] for text in ious] == [f"{evaluation.metrics[f'iou/{name}']:.4f}" for name in CLASSES]
    worst = page.locator(".examples").nth(1).locator(".file").all_inner_texts()
    assert [int(name.partition("#")[2]) for name in worst] == evaluation.details["worst_examples"]


def test_the_pictures_at_the_end_of_a_run_are_the_best_checkpoints(odd_run, browse, tmp_path):
    assert [path.name for path in (odd_run / "best").glob("*.index")] == ["ckpt-2.index"]
    at_the_end = sources(browse(odd_run / "report.html"), ".prediction img")
    assert sources(browse(official_ext.report(odd_run, output=tmp_path / "a.html")), ".prediction img") == at_the_end
    shutil.copytree(odd_run, tmp_path / "last", ignore=shutil.ignore_patterns("best"))
    page = browse(official_ext.report(tmp_path / "last"))
    assert "The last, of step 4" in page.inner_text("#summary")
    assert sources(page, ".prediction img") != at_the_end[:5]


@pytest.mark.parametrize("experiment", ["vgg16_custom", "icnet_custom", "yolo_custom"])
def test_every_task_has_a_whole_report(experiment, tiny_run, browse, tmp_path, warned):
    page = browse(official_ext.report(tiny_run(experiment), output=tmp_path / "report.html"))
    assert not warned
    assert sections(page) == ["summary", "curves", "classes", "errors", "predictions", "batch", "model", "settings"]
    weights = tiny.tensors(tiny_run(experiment), "ema/")
    assert f"with {sum(each.size for each in weights.values()):,} parameters" in page.inner_text("#model")
    assert "backbone" in page.locator(".group > .title b").all_inner_texts()


def test_samples_in_one_batch_are_what_is_served(tiny_run):
    model = trained.load(RunDirectory(tiny_run("icnet_custom")))
    for sample in samples.predict(model.task, model.model, model.task.dataset["validation"], [3, 0]):
        served = model.task.serve(model.model, tf.constant(sample.example["image"][None]))
        assert np.mean(sample.prediction["mask"] == served["mask"][0].numpy()) > 0.999


def test_eighty_classes_get_a_heat_map_and_a_few_named_curves(odd_run, browse, tmp_path):
    names = [*CLASSES, *(f"class\x07{index}" for index in range(76))]
    folder = shutil.copytree(odd_run, tmp_path / "run")
    metadata = json.loads((folder / "metadata.json").read_text())
    (folder / "metadata.json").write_text(json.dumps({**metadata, "classes": names}))
    matrix = 50 * np.eye(80, dtype=int)
    matrix[0, 3] = 9
    curves = {name: [index / 80] * 101 for index, name in enumerate(names)}
    edit_best(folder, lambda found: found["details"].update(confusion_matrix=matrix.tolist(), precision_recall=curves))
    page = browse(official_ext.report(folder))
    assert page.locator("#classes tbody tr").count() == 80
    assert page.locator("#errors td").all_inner_texts() == ["<b>x</b>", "_猫", "9", "15.3%"]
    assert b"&lt;b&gt;x&lt;/b&gt;" in decoded(sources(page, "#errors img")[0])
    legend = page.locator(".wide .tag").all_inner_texts()
    assert len(legend) == 7 and legend[-2:] == [
        "<b>x</b> 0.000 (too few to score)",
        f"mean of all classes {79 / 160:.3f}",
    ]


@pytest.mark.parametrize(
    ("old", "new", "cause", "has_diagram"),
    [
        ("path: demo", "path: /nowhere/at/all", "/nowhere/at/all", True),
        ("demo_examples: 20", "demo_examples: 24", "has changed", True),
        ("experiment: fcn_land_cover", "experiment: someone_elses", "--import", False),
    ],
)
def test_without_its_data_or_code_a_report_says_what_is_left_out(
    old, new, cause, has_diagram, odd_run, browse, tmp_path
):
    folder = shutil.copytree(odd_run, tmp_path / "run")
    (folder / "params.yaml").write_text((folder / "params.yaml").read_text().replace(old, new))
    page = browse(official_ext.report(folder))
    assert cause in page.inner_text(".note")
    assert sections(page) == ["summary", "curves", "classes", "errors", *["model"] * has_diagram, "settings"]


def test_a_comparison_shows_only_the_settings_that_differ(odd_run, browse, tmp_path):
    other = shutil.copytree(odd_run, tmp_path / "other")
    (other / "params.yaml").write_text((other / "params.yaml").read_text().replace("  seed: 0", "  seed: 7"))
    edit_best(other, lambda found: found["metrics"].update(mean_iou=0.9999))
    assert cli.main(["report", str(odd_run), str(other), f"--output={tmp_path}/both.html"]) == 0
    page = browse(tmp_path / "both.html")
    assert page.locator("#settings td").all_inner_texts() == ["task.seed", "0", "7"]
    assert page.locator("#summary .winner").all_inner_texts() == ["0.9999"]
    assert page.locator("#curves .chart").first.locator(".tag").all_inner_texts() == [odd_run.name, "other"]
    # Its resamples are the first run's, so the pairs do not differ at all.
    assert "may be chance (paired" in page.inner_text("#differences")


def test_a_sweep_shows_its_trials_and_the_score_against_each_setting(browse, tmp_path):
    space = {"a.rate": {"log_uniform": [1e-4, 1]}, "a.size": {"choice": [[8, 8], "<b>x</b>"]}}
    trials = [
        TrialSummary(0, "pruned", {"a.rate": 0.5, "a.size": [8, 8]}, 0.1, [None, 0.1]),
        TrialSummary(1, "complete", {"a.rate": 0.01, "a.size": [8, 8]}, 0.4, [0.5, 0.4]),
        TrialSummary(2, "complete", {"a.rate": 0.001, "a.size": "<b>x</b>"}, 0.3, [0.5, 0.3]),
        TrialSummary(3, "failed", {"a.rate": 0.9, "a.size": [8, 8]}, message="<b>x</b> broke"),
    ]
    SweepSummary("mine", "error", False, "tpe", "median", 4, space, [], trials).write(tmp_path)
    page = browse(official_ext.report(tmp_path))
    assert page.inner_text(".headline > b") == "0.3000"
    assert page.locator("#trials tr:not(.remark) td:first-child").all_inner_texts() == ["2", "1", "0", "3"]
    assert page.inner_text(".remark").strip() == "<b>x</b> broke"
    assert page.locator("figcaption").all_inner_texts()[:2] == ["rate", "size"]


def test_wrong_arguments_are_refused_and_nothing_is_overwritten(odd_run, tmp_path):
    params = (odd_run / "params.yaml").read_text()
    for arguments in ([], [tmp_path], [odd_run, f"--output={odd_run}/params.yaml"], [odd_run, f"--output={tmp_path}"]):
        assert cli.main(["report", *map(str, arguments)]) == 2
    assert (odd_run / "params.yaml").read_text() == params


def logged(folder):
    """(tag, step, tensor) of all of a folder's event files."""
    loaders = (LegacyEventFileLoader(str(path)) for path in sorted(folder.glob("events.*")))
    found = (event for loader in loaders for event in loader.Load())
    return [(value.tag, event.step, value.tensor) for event in found for value in event.summary.value]


def test_tensorboard_gets_sample_predictions_at_each_validation(odd_run):
    pictures = [each for each in logged(odd_run / "validation") if each[0].startswith("truth_and_prediction")]
    assert [(tag[-1], step) for tag, step, _ in pictures] == [("0", 2), ("1", 2), ("0", 4), ("1", 4)]
    assert Image.open(io.BytesIO(pictures[0][2].string_val[2])).width > 640


@dataclasses.dataclass
class LineConfig(config_definitions.TaskConfig):
    pass


@task_factory.register_task_cls(LineConfig)
class LineTask(base_task.Task):
    """Written the Model Garden way."""

    def build_model(self):
        return tf_keras.Sequential([tf_keras.layers.Dense(5, name="wide"), tf_keras.layers.Dense(1, name="narrow")])

    def build_inputs(self, params, input_context=None):
        batches = tf.data.Dataset.from_tensors((tf.ones([4, 3]), tf.ones([4, 1])))
        return batches.repeat() if params.is_training else batches

    def build_losses(self, labels, model_outputs, aux_losses=None):
        return tf.reduce_mean(tf.square(labels - model_outputs))


@exp_factory.register_config_factory("test_reported_line")
def line():
    optimizer = {
        "optimizer": {"type": "sgd"},
        "learning_rate": {"type": "constant", "constant": {"learning_rate": 0.01}},
    }
    trainer = {"train_steps": 6, "checkpoint_interval": 2, "summary_interval": 1, "optimizer_config": optimizer}
    return config_definitions.ExperimentConfig(
        task=LineConfig({"train_data": {"global_batch_size": 4, "is_training": True}}),
        trainer=config_definitions.TrainerConfig(trainer),
    )


def test_a_model_garden_task_without_validation_has_curves_and_a_diagram(browse, tmp_path, warned):
    official_ext.train("test_reported_line", model_dir=tmp_path, mode="train")
    page = browse(tmp_path / "report.html")
    assert not warned
    assert sections(page) == ["summary", "curves", "model", "settings"]
    assert page.inner_text(".headline > b") == f"{rows_of(tmp_path, 'train')[-1]['training_loss']:.4f}"
    assert " ".join(page.inner_text(".diagram").split()) == "input 3 wide 20 Dense 5 narrow 6 Dense 1 output 1"


def test_a_diverged_run_has_a_report_that_says_so(browse, tmp_path):
    override = "trainer.optimizer_config.learning_rate.constant.learning_rate=1e30"
    with pytest.raises(DivergedError):
        official_ext.train("test_reported_line", model_dir=tmp_path, params_override=override)
    assert browse(tmp_path / "report.html").inner_text(".badge") == "diverged"
    assert browse(official_ext.report(tmp_path)).inner_text(".badge") == "diverged"


def test_a_resume_leaves_no_stale_step_in_tensorboard(browse, tmp_path):
    def stop_at(step):
        def listener(event):
            if isinstance(event, callbacks.Summarised) and event.step == step:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            official_ext.train("test_reported_line", model_dir=tmp_path, listeners=[listener])
        return sorted(step for tag, step, _ in logged(tmp_path / "train") if tag == "training_loss")

    assert stop_at(4) == [1, 2, 3, 4]
    assert stop_at(3) == [1, 2, 3]
    assert f"--model_dir={tmp_path}" in browse(tmp_path / "report.html").inner_text("#summary")


def test_a_report_that_cannot_be_written_only_warns(tmp_path, monkeypatch, warned):
    monkeypatch.setattr(pages, "fill_template", lambda *_, **__: 1 / 0)
    assert official_ext.train("test_reported_line", model_dir=tmp_path).step == 6
    assert len(warned) == 1 and "The report" in warned[0] and "ZeroDivisionError" in warned[0]
