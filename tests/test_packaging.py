import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_wheel_holds_every_file_of_the_package_and_its_recipes_work_by_name(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "__pycache__", "runs", "*.egg-info")
    )
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(command, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(tmp_path / "installed")
    assert packed == {str(path.relative_to(source)) for path in (source / "official_ext").rglob("*") if path.is_file()}

    program = "import official_ext.cli as cli; assert '/installed/' in cli.__file__; cli.run()"
    command = [sys.executable, "-c", program, "config", "--experiment=icnet_binary", "--recipe=gpu"]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "installed")}
    printed = subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True).stdout
    assert yaml.safe_load(printed)["task"]["model"]["input_size"] == [768, 768]
