"""The doctor's results."""

import dataclasses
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

    def as_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **dataclasses.asdict(self)}
