"""`runs` and shell completion, which both answer without TensorFlow."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import official_ext
from official_ext import cli
from official_ext.training.run_directory import RunDirectory

WITHOUT_TENSORFLOW = "import sys; sys.modules['tensorflow'] = None; from official_ext import cli; cli.run()"


def test_each_state_and_a_damaged_run(tiny_run, tmp_path):
    names = ["done", "going", "sweep/killed", "bad\nparams", "bad_best", "no_metadata"]
    done, going, killed, bad_params, bad_best, no_metadata = (
        shutil.copytree(tiny_run("own_task"), tmp_path / name) for name in names
    )
    for path in [killed / "outcome.json", *killed.glob("ckpt-4.*"), no_metadata / "metadata.json"]:
        path.unlink()
    (bad_params / "params.yaml").write_text("[")
    next((bad_best / "best").glob("*.state.json")).write_text('{"state": 1}')
    (export := tmp_path / "export").mkdir()
    for name in ("params.yaml", "metadata.json"):
        shutil.copy(done / name, export)
    (tmp_path / "loop").symlink_to(tmp_path)
    for path in done.iterdir():
        os.utime(path, (0, path.stat().st_mtime - 3.5 * 86400))
    with RunDirectory(tmp_path / "refused").claimed():
        pass
    with RunDirectory(going).claimed():
        command = [sys.executable, "-c", WITHOUT_TENSORFLOW, "runs", tmp_path]
        printed = subprocess.run(command, capture_output=True, text=True, check=True)
        runs = {os.path.relpath(run.model_dir, tmp_path): run for run in official_ext.list_runs(tmp_path)}
    states = ["finished", "running", "killed", "damaged", "damaged", "damaged", "not started"]
    assert {name: run.state for name, run in runs.items()} == dict(zip([*names, "refused"], states, strict=True))
    metric = runs["done"].metric
    best = min(row[metric] for row in RunDirectory(done).read_metrics() if row["split"] == "validation")
    lines = printed.stdout.splitlines()
    assert lines[1].split() == [str(done), "own_task", "demo", "finished", metric, f"{best:.4f}", "3", "d"]
    assert len(lines) == 8 and "killed at 2/4" in printed.stdout and "metadata.json is missing" in printed.stderr


def test_no_runs_and_no_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["runs", "--json"]) == 0 and json.loads(capsys.readouterr().out) == {"runs": []}
    assert cli.main(["runs", "nowhere"]) == 2 and "nowhere is not a folder" in capsys.readouterr().err


@pytest.mark.quick
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("tr", {"train"}),
        ("train --max", {"--max_minutes"}),
        ("check --experiment=yolo_c", {"yolo_coco", "yolo_custom"}),
        ("train --experiment=yolo_custom --recipe=", {"cpu", "gpu", "reference", "scratch"}),
        ("eval ru", {"run_a/"}),
    ],
)
def test_bash_completes(typed, offered, tmp_path):
    (tmp_path / "run_a").mkdir()
    (program := tmp_path / "official-ext").write_text(f"#!{sys.executable}\n{WITHOUT_TENSORFLOW}")
    program.chmod(0o755)
    script = """
        eval "$(official-ext completion bash)"
        COMP_LINE="official-ext $1"; COMP_POINT=${#COMP_LINE}; COMP_TYPE=9
        $(complete -p official-ext | sed 's/.*-F //') "" "" && printf '%s\\n' "${COMPREPLY[@]}"
    """
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script, "-", typed], cwd=tmp_path, env=environment, capture_output=True)
    assert set(done.stdout.decode().split()) == offered
