import sys

import pytest

from official_ext.tuning import sweep, trial
from tests.tuning import fake_trainer


@pytest.fixture
def fake_trials(monkeypatch):
    monkeypatch.setattr(trial, "command", lambda run, _: [sys.executable, fake_trainer.__file__, str(run.path)])
    monkeypatch.setattr(trial, "_POLL_S", 0.02)
    monkeypatch.setattr(sweep, "_POLL_S", 0.02)
