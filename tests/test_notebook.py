"""The example notebook, in a real kernel, on a tiny model."""

import re
import shutil
import tempfile
from pathlib import Path

import nbclient
import nbformat
import pytest
from jupyter_client import AsyncKernelManager

from official_ext.common.logs import VERBOSE
from tests import tiny

FOLDER = Path(__file__).parents[1] / "experiments" / "tutorial"
STRAY = re.compile(r"\.cc:\d+\]|^[IWE]\d{4} |WARNING|INFO:|Warning:|retracing|tensorflow/", re.MULTILINE)


@pytest.mark.slow
def test_the_notebook_goes_round_the_loop_with_no_stray_line(tmp_path, monkeypatch):
    notebook = nbformat.read(FOLDER / "loop.ipynb", as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    overrides = tiny.settings("detect", trainer__validation_interval=0, trainer__checkpoint_interval=0)
    overrides.update({"trainer.train_steps": 40, "task.feature_cache.views": 1})
    (parameters,) = (cell for cell in code if "parameters" in cell.metadata.get("tags", ()))
    parameters.source += f"\nsettings.update(image_size=64, steps=40, params_override={overrides!r})"
    # As the command line does. It is a large share of the time to import and trace.
    parameters.source += "\nofficial_ext.common.environment.collect_garbage_rarely()"
    shutil.copy(FOLDER / "shapes.py", tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    # Under pytest the kernel would not capture what C++ writes, as it does for a user.
    for name in ("PYTEST_CURRENT_TEST", VERBOSE):
        monkeypatch.delenv(name, raising=False)
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as sockets:
        kernel = AsyncKernelManager(transport="ipc", ip=f"{sockets}/kernel")
        client = nbclient.NotebookClient(
            notebook, kernel, startup_timeout=600, resources={"metadata": {"path": tmp_path}}
        )
        client.execute(cleanup_kc=True)
    nbformat.write(notebook, tmp_path / "executed.ipynb")
    outputs = [output for cell in code for output in cell.outputs]
    assert STRAY.findall("".join(output.get("text", "") for output in outputs)) == []
    shown = [output.data for output in outputs if "data" in output]
    assert max(len(each["text/plain"]) for each in shown) < 2000
    pictured = [each["text/plain"] for each in shown if "<img" in each.get("text/html", "")]
    # So weak a model may give `audit` no suspect to draw.
    pictured = [text for text in pictured if "with suspect labels" not in text]
    starts = ["Data", "TrainResult", "PredictResult", "Evaluation", "PredictResult"]
    assert len(pictured) == len(starts) and all(map(str.startswith, pictured, starts))
    (work,) = tmp_path.glob("shapes-*")
    assert len(list((work / "shapes/labels/train").iterdir())) == 110
    assert len(list((work / "predictions").glob("*.overlay.jpg"))) == 30
