"""The doctor's results, and the process that runs its stages: a broken driver can crash or hang one."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal


@dataclasses.dataclass(frozen=True)
class Check:
    """One finding. Each that has failed, or is a warning, has a `fix`."""

    name: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    fix: str = ""


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """`machine` has the facts behind the checks: versions, cores, GPUs and the driver."""

    machine: dict[str, Any]
    checks: list[Check]

    @property
    def ok(self) -> bool:
        return all(check.status != "failed" for check in self.checks)

    def __repr__(self) -> str:
        faults = [f"  {each.status}: {each.name}: {each.detail} Fix: {each.fix}" for each in self.checks if each.fix]
        return "\n".join([f"Diagnosis(ok={self.ok}, {len(self.checks)} checks)", *faults])

    def as_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **dataclasses.asdict(self)}


TIMEOUT_S = 300
TIMED_OUT = "The process timed out"
_TAIL_LINES, _LONGEST_LINE = 6, 400

# The name of a function in `stages`, and its arguments.
Stage = tuple[str, dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What a stage returned, or else its `error`. It has neither if an earlier stage ended the process."""

    value: Any = None
    error: str = ""


def tail(text: str) -> str:
    return "\n".join(line[:_LONGEST_LINE] for line in text.strip().splitlines()[-_TAIL_LINES:])


@contextlib.contextmanager
def started(stages: Sequence[Stage], folder: Path) -> Iterator[Callable[[], list[Outcome]]]:
    """Yields the function that waits for each stage's outcome. The process ends with the block."""
    # The package may be running from a checkout that is not installed.
    program = (
        f"import sys; sys.path.append({str(Path(__file__).parents[2])!r});"
        " from official_ext.diagnosis import stages; stages.main(*sys.argv[1:])"
    )
    variables = {**os.environ, "OFFICIAL_EXT_CACHE_DIR": str(folder / "cache"), "MLFLOW_TRACKING_URI": ""}
    with tempfile.TemporaryFile() as output, tempfile.NamedTemporaryFile("r", dir=folder) as results:
        command = [sys.executable, "-P", "-c", program, json.dumps(stages), results.name]
        process = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

        def outcomes() -> list[Outcome]:
            try:
                ending = f"The process ended with status {process.wait(TIMEOUT_S)}."
            except subprocess.TimeoutExpired:
                process.kill()
                ending = f"{TIMED_OUT} after {TIMEOUT_S} s."
            found = [Outcome(**json.loads(line)) for line in results if line.endswith("\n")]
            output.seek(0)
            found.append(Outcome(error=f"{ending}\n{tail(output.read().decode(errors='replace'))}".strip()))
            return [*found, *[Outcome()] * len(stages)][: len(stages)]

        try:
            yield outcomes
        finally:
            process.kill()
            process.wait()
