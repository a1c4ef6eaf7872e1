"""What the benchmarks share: running the command, and reading what a run logged."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

HERE = Path(__file__).resolve().parent
COMMAND = (sys.executable, "-m", "official_ext.cli")


@dataclasses.dataclass(frozen=True)
class Finished:
    wall_s: float
    peak_mb: float
    output: str


def _start(command: Sequence[object], output: IO[str], environment: Mapping[str, object]) -> subprocess.Popen[bytes]:
    variables = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    return subprocess.Popen(list(map(str, command)), env=variables, stdout=output, stderr=output)


def _checked_output(process: subprocess.Popen[bytes], output: IO[str]) -> str:
    output.seek(0)
    text = output.read()
    if process.returncode:
        raise RuntimeError(f"{process.args!r} ended with status {process.returncode}:\n{text[-3000:]}")
    return text


def run(command: Sequence[object], **environment: object) -> Finished:
    """Runs a command to its end, and raises with its output if it fails."""
    with tempfile.TemporaryFile("w+") as output:
        started = time.monotonic()
        process = _start(command, output, environment)
        _, status, usage = os.wait4(process.pid, 0)
        wall_s, process.returncode = time.monotonic() - started, os.waitstatus_to_exitcode(status)
        return Finished(wall_s, usage.ru_maxrss / 1024, _checked_output(process, output))


def run_until(command: Sequence[object], is_enough: Callable[[], bool], **environment: object) -> None:
    """Runs a command until it ends or `is_enough`, which is asked every two seconds."""
    with tempfile.TemporaryFile("w+") as output, _start(command, output, environment) as process:
        while process.poll() is None:
            if is_enough():
                process.terminate()
                return
            time.sleep(2)
        _checked_output(process, output)


def train_command(
    experiment: str, data: object, folder: Path, override: Mapping[str, Any], *flags: object
) -> list[Any]:
    location = [f"--experiment={experiment}", f"--data={data}", f"--model_dir={folder}"]
    return [*COMMAND, "train", *location, f"--params_override={json.dumps(override)}", *flags]


def peer(python: str, script: str, *flags: str) -> dict[str, Any]:
    """Runs a peer in its own environment, and returns the JSON line that it ends with."""
    lines = run([python, HERE / "peers" / script, *flags]).output.splitlines()
    return dict(json.loads(next(line for line in reversed(lines) if line.startswith('{"peer"'))))


def logged(folder: Path, split: str) -> list[dict[str, Any]]:
    """The whole rows so far, also of a run that is still going."""
    path = folder / "metrics.jsonl"
    rows = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
    return [row for row in rows if row["split"] == split]


def steady_speed(folder: Path) -> float:
    """Median images/s, leaving out the first summary, which includes tracing."""
    return float(statistics.median(row["images_per_second"] for row in logged(folder, "train")[1:]))


def report(**figures: Any) -> None:
    rounded = {name: round(value, 4) if isinstance(value, float) else value for name, value in figures.items()}
    print(json.dumps(rounded), flush=True)
