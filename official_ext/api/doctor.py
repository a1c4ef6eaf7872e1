"""`doctor`. It does not load TensorFlow, which may be what is broken."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from official_ext import diagnosis
from official_ext.common import environment
from official_ext.diagnosis import Check, Diagnosis


def _checks(facts: dict[str, Any], folder: Path) -> Iterator[Check]:
    """Adds what it learns to `facts`."""
    yield diagnosis.check_versions(facts["versions"])
    with diagnosis.started([("survey", {}), ("horovod", {})], folder) as outcomes:
        survey, horovod = outcomes()
    if survey.error:
        yield Check("TensorFlow", "failed", f"It does not start. {survey.error}", diagnosis.REINSTALL)
        return
    facts.update(survey.value, horovod=horovod.value)
    gpus = len(facts["gpus"])
    yield diagnosis.check_driver(facts["driver"], facts["cuda"])
    yield from diagnosis.check_devices(survey.value, len(facts["driver"]["gpus"]))
    yield (build := diagnosis.check_horovod(horovod, gpus))
    yield diagnosis.check_shared_memory(gpus)
    yield from diagnosis.check_training(gpus, build.status in ("ok", "warning"), folder)


def doctor(*, on_check: Callable[[Check], object] = lambda _: None) -> Diagnosis:
    """Tests this machine: what is installed, then a tiny training on its devices, a resume and an export.

    A problem is a failed check in the result, not an error. Nothing is downloaded or kept.

    Args:
        on_check: Called with each check as it ends.
    """
    facts = {"versions": diagnosis.versions(), "cores": environment.usable_cores(), "driver": diagnosis.driver()}
    found = []
    with tempfile.TemporaryDirectory(prefix="official-ext-", ignore_cleanup_errors=True) as folder:
        for check in _checks(facts, Path(folder)):
            found.append(check)
            on_check(check)
    return Diagnosis(facts, found)
