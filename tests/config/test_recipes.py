import json
import shutil
from pathlib import Path

import pytest

import official_ext
from official_ext import UserError, cli, config
from official_ext.config import keys, recipes
from tests import tiny

ROOT = Path(__file__).parents[2]
# For each file that release 0.1.0 had in configs/<experiment>/, the keys that it changed from the defaults.
RELEASED = json.loads((ROOT / "tests" / "fixtures" / "recipes_0.1.0.json").read_text())


@pytest.fixture
def own_recipes(monkeypatch):
    monkeypatch.setattr(recipes, "_RECIPES", {name: dict(own) for name, own in recipes._RECIPES.items()})


def changes(experiment, **arguments):
    different = keys.differences(
        official_ext.load_config(experiment), official_ext.load_config(experiment, **arguments)
    )
    return {key: new for key, (_, new) in different.items()}


@pytest.mark.parametrize("experiment", tiny.SHIPPED)
def test_every_recipe_loads_without_a_warning_and_is_described(experiment, capsys):
    described = official_ext.list_recipes(experiment)
    assert "not been run" in described["gpu"] and all(described.values())
    assert [name for name in described if not changes(experiment, recipe=name)] == ["cpu"]
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_file_and_its_recipe_give_the_released_config(name):
    from_file = official_ext.load_config(config_file=ROOT / "configs" / f"{name}.yaml")
    experiment, recipe = name.split("/")
    assert keys.differences(from_file, official_ext.load_config(experiment, recipe=recipe)) == {}
    corrected = {"runtime.sync_batch_norm": True} if recipe == "gpu" and experiment != "yolo_coco" else {}
    assert {key: keys.lookup(from_file, key) for key in RELEASED[name]} == RELEASED[name] | corrected


def test_files_and_overrides_go_on_top_of_the_recipe(tmp_path):
    (tmp_path / "mine.yaml").write_text("experiment: vgg16_custom\ntrainer: {epochs: 3}\ntask: {seed: 1}")
    loaded = official_ext.load_config(
        recipe="resnet", config_file=tmp_path / "mine.yaml", params_override="task.seed=2"
    )
    assert (loaded.task.model.input_size, loaded.task.seed) == ([192, 192], 2)
    assert (loaded.trainer.epochs, loaded.trainer.train_steps) == (3, None)


def test_a_recipe_file_still_serves_another_experiment_or_as_an_override():
    path = ROOT / "configs" / "icnet_pets" / "gpu.yaml"
    assert changes("icnet_custom", config_file=path)["task.model.input_size"] == [512, 512]
    assert changes("icnet_pets", params_override=str(path)) == changes("icnet_pets", recipe="gpu")


@pytest.mark.parametrize("verb", ["train", "config", "check"])
def test_a_wrong_name_lists_the_right_ones(verb, capsys):
    assert cli.main([verb, "--experiment=yolo_custom", "--recipe=gpus"]) == 2
    assert (
        "--recipe: yolo_custom has no recipe 'gpus'. Choose from: cpu, gpu, reference, scratch."
        in capsys.readouterr().err
    )


@pytest.mark.slow
def test_a_sweep_file_names_a_recipe(tmp_path):
    (tmp_path / "sweep.yaml").write_text(
        "{experiment: yolo_custom, recipe: gpus, trials: 1, space: {task.seed: {choice: [1, 2]}}}"
    )
    with pytest.raises(UserError, match=r"sweep\.yaml: .*no recipe 'gpus'"):
        official_ext.tune(tmp_path / "sweep.yaml")


def test_a_plug_in_has_recipes(own_recipes, tmp_path, capsys):
    with pytest.raises(UserError, match="It has none"):
        official_ext.load_config("own_task", recipe="long")
    (tmp_path / "wide.yaml").write_text("# Long,\n# and wide.\nrecipe: long\ntask: {filters: 99}  # More")
    config.register_recipe("own_task", "long", {"trainer.train_steps": 5000}, "Longer.")
    config.register_recipe("own_task", "wide", tmp_path / "wide.yaml")
    assert changes("own_task", recipe="wide") == {"trainer.train_steps": 5000, "task.filters": 99}
    assert cli.main(["list"]) == cli.main(["list", "--experiment=own_task"]) == 0
    said = capsys.readouterr().out
    assert "dots.  [long, wide]\n" in said and said.endswith("long  Longer.\nwide  Long, and wide.\n")


def test_mistakes_in_a_recipe_name_it(own_recipes):
    config.register_recipe("own_task", "typo", {"task.filter": 1})
    config.register_recipe("own_task", "loop", {"recipe": "loop"})
    for name, message in {"typo": "task.filter: unknown key", "loop": ".*builds on itself"}.items():
        with pytest.raises(UserError, match=f"^recipe own_task/{name}: {message}"):
            official_ext.load_config("own_task", recipe=name)
    with pytest.raises(UserError, match="already has a recipe 'gpu'"):
        config.register_recipe("yolo_custom", "gpu", {})


def test_a_run_is_not_resumed_under_another_recipe(tiny_run, own_recipes, tmp_path):
    run = shutil.copytree(tiny_run("vgg16_custom"), tmp_path / "run")
    config.register_recipe("vgg16_custom", "other", {"task.model.width": 0.125})
    with pytest.raises(UserError, match=r"--recipe: .* its own settings"):
        official_ext.train(model_dir=run, recipe="other")
