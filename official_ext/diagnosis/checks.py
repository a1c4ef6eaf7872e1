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

    def __repr__(self) -> str:
        faults = [f"  {each.status}: {each.name}: {each.detail} Fix: {each.fix}" for each in self.checks if each.fix]
        return "\n".join([f"Diagnosis(ok={self.ok}, {len(self.checks)} checks)", *faults])

    def as_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **dataclasses.asdict(self)}
