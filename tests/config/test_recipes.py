import runpy
from pathlib import Path

import pytest

import official_ext
from official_ext.config import keys
from tests import tiny

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"
RECIPES = sorted(path for path in CONFIGS.glob("*/*.yaml") if path.parent.name != "runtime")


@pytest.mark.parametrize("experiment", tiny.SHIPPED)
def test_cpu_yaml_spells_out_the_defaults(experiment):
    spelt = official_ext.load_config(config_file=CONFIGS / experiment / "cpu.yaml")
    assert keys.differences(official_ext.load_config(experiment), spelt) == {}
    assert "not been run" in (CONFIGS / experiment / "gpu.yaml").read_text()


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_recipe_loads_without_a_warning_and_opens_with_its_command(path, capsys):
    assert official_ext.load_config(config_file=path).experiment == path.parent.name
    assert "warning" not in capsys.readouterr().err
    assert f"--config_file={path.relative_to(ROOT)}" in path.read_text().partition("\nexperiment:")[0]


def test_the_reference_of_keys_is_current():
    render = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["render"]
    assert render() == (ROOT / "docs" / "reference.md").read_text(), "Run `make docs`."
