"""`doctor`. It does not load TensorFlow, which may be what is broken."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from official_ext.common import environment
from official_ext.diagnosis import checks
from official_ext.diagnosis.checks import Check, Diagnosis


def _checks(facts: dict[str, Any], folder: Path) -> Iterator[Check]:
    """Adds what it learns to `facts`."""
    yield checks.check_versions(facts["versions"])
    with checks.started([("survey", {}), ("horovod", {})], folder) as outcomes:
        survey, horovod = outcomes()
    if survey.error:
        yield Check("TensorFlow", "failed", f"It does not start. {survey.error}", checks.REINSTALL)
        return
    facts.update(survey.value, horovod=horovod.value)
    gpus = len(facts["gpus"])
    yield checks.check_driver(facts["driver"], facts["cuda"])
    yield from checks.check_devices(survey.value, len(facts["driver"]["gpus"]))
    yield (build := checks.check_horovod(horovod, gpus))
    yield checks.check_shared_memory(gpus)
    yield from checks.check_training(gpus, build.status in ("ok", "warning"), folder)


def doctor(*, on_check: Callable[[Check], object] = lambda _: None) -> Diagnosis:
    """Tests this machine: what is installed, then a tiny training on its devices, a resume and an export.

    A problem is a failed check in the result, not an error. Nothing is downloaded or kept.

    Args:
        on_check: Called with each check as it ends.
    """
    facts = {"versions": checks.versions(), "cores": environment.usable_cores(), "driver": checks.driver()}
    found = []
    with tempfile.TemporaryDirectory(prefix="official-ext-", ignore_cleanup_errors=True) as folder:
        for check in _checks(facts, Path(folder)):
            found.append(check)
            on_check(check)
    return Diagnosis(facts, found)
