"""`doctor`, on a machine whose GPUs are mocks, or logical CPU devices."""

import contextlib
import copy
import json
import os
import types

import pytest

import official_ext
from official_ext import cli, diagnosis
from official_ext.api import doctor_stages
from official_ext.diagnosis import Outcome

TRAINED = {"losses": [2.0, 1.0], "update": [3.0, 4.0]}
started = diagnosis.started


def survey(count, capability=(8, 0)):
    gpus = [{"device_name": "Card", "compute_capability": capability}] * count
    return {"cuda": "12.5.1", "cudnn": "9", "built_for": ["sm_60", "compute_90"], "gpus": gpus}


@pytest.fixture
def fake(tmp_path, monkeypatch):
    """A sound machine with two GPUs. A test changes what its nvidia-smi does, or a stage's outcome."""

    def nvidia_smi(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    outcomes = {
        "survey": Outcome(survey(2)),
        "horovod": Outcome({"version": "0.28.1", "libraries": ["Gloo", "NCCL"]}),
        "train": Outcome(TRAINED),
        "resume": Outcome(0.0),
        "export": Outcome(True),
    }
    state = types.SimpleNamespace(outcomes=outcomes, nvidia_smi=nvidia_smi, settings=[], shm=2**32)

    def outcome_of(name, arguments):
        state.settings += [arguments["settings"]] if name == "train" else []
        return outcomes.get(os.path.basename(arguments["run"]) if name == "train" else None, outcomes[name])

    nvidia_smi("echo 'Card, 550.54.15, 40960 MiB'; echo 'Card, 550.54.15, 40960 MiB'")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(diagnosis.shutil, "disk_usage", lambda _: types.SimpleNamespace(total=state.shm, free=2**40))
    monkeypatch.setattr(
        diagnosis,
        "started",
        lambda group, _: contextlib.nullcontext(lambda: [outcome_of(*each) for each in group]),
    )
    return state


def problems():
    found = official_ext.doctor().checks
    assert all(check.fix for check in found if check.status in ("failed", "warning"))
    return {check.name: f"{check.status}: {check.detail} {check.fix}" for check in found if check.status != "ok"}


@pytest.mark.slow
def test_the_trials_for_gpus_pass_on_cpu_devices(fake, monkeypatch):
    fake.outcomes["horovod"] = Outcome({"version": None, "libraries": []})
    mocked = diagnosis.started

    def on_the_cpu(group, folder):
        if group[0][0] == "survey":
            return mocked(group, folder)
        group = copy.deepcopy(group)
        runtimes = [arguments["settings"]["runtime"] for name, arguments in group if name == "train"]
        for runtime in runtimes:
            runtime["num_gpus"] = 0
        if "workers" in runtimes[0]:  # Only a new process can make logical devices.
            return started(group, folder)
        return contextlib.nullcontext(lambda: [Outcome(**each) for each in doctor_stages.outcomes(group)])

    monkeypatch.setattr(diagnosis, "started", on_the_cpu)
    found = [check for check in official_ext.doctor().checks if check.name != "Horovod"]
    assert [check for check in found if check.status != "ok"] == []
    trials = ["train with float16 and XLA", "train on one GPU", "resume", "export", "train on 2 GPUs"]
    assert [check.name for check in found[-5:]] == trials


def test_the_survey_describes_this_tensorflow():
    found = doctor_stages.survey()
    assert found.keys() == survey(0).keys() and "compute_90" in found["built_for"]
    assert diagnosis.check_versions(diagnosis.versions()).status == "ok"


@pytest.mark.parametrize(
    ("gpus", "batch", "replicas"), [(0, 16, [0, 0]), (1, 16, [0, 1, 1, 1]), (3, 18, [0, 1, 1, 3, 3])]
)
def test_each_set_of_devices_trains_on_the_same_batch(fake, gpus, batch, replicas):
    fake.outcomes["survey"] = Outcome(survey(gpus))
    names = [check.name for check in official_ext.doctor().checks]
    assert [each["runtime"]["num_gpus"] for each in fake.settings] == replicas
    assert {each["task.train_data.global_batch_size"] for each in fake.settings} == {batch}
    assert names.count("resume") == names.count("export") == 1


@pytest.mark.parametrize(
    ("stage", "outcome", "check", "words"),
    [
        ("survey", Outcome(error="Illegal instruction"), "TensorFlow", ["failed", "Illegal", "pip install"]),
        ("survey", Outcome(survey(0)), "devices", ["failed", "finds 0", ".[gpu]"]),
        ("survey", Outcome(survey(1)), "devices", ["warning", "finds 1"]),
        ("survey", Outcome(survey(2, (12, 0))), "compute capability", ["warning", "sm_120"]),
        ("horovod", Outcome(error="undefined symbol"), "Horovod", ["failed", "install-horovod --force"]),
        ("horovod", Outcome({"version": "0.28.1", "libraries": ["Gloo"]}), "Horovod", ["warning", "NCCL"]),
        ("train_on_2_GPUs", Outcome({**TRAINED, "update": [1.5, 2.0]}), "train on 2 GPUs", ["failed", "50.00%", "P2P"]),
        (
            "train_on_2_GPUs",
            Outcome(error="NCCL: /dev/shm/nccl-x is full"),
            "train on 2 GPUs",
            ["failed", "--shm-size"],
        ),
        ("train_with_Horovod", Outcome({**TRAINED, "losses": [2, 1.1]}), "train with Horovod", ["failed", "10.00%"]),
        (
            "train_with_float16_and_XLA",
            Outcome(error="libdevice not found"),
            "train with float16 and XLA",
            ["XLA_FLAGS"],
        ),
        ("train_on_2_GPUs", Outcome(error=diagnosis.TIMED_OUT), "train on 2 GPUs", ["failed", "is busy", "P2P"]),
        ("resume", Outcome(1e-7), "resume", ["failed", "1e-07"]),
        ("export", Outcome(error="CUDA_ERROR_OUT_OF_MEMORY"), "export", ["failed", "nvidia-smi"]),
    ],
)
def test_a_fault_is_named_with_its_fix(fake, stage, outcome, check, words):
    fake.outcomes[stage] = outcome
    found = problems()
    assert list(found) == [check] and all(word in found[check] for word in words)


def test_what_needs_a_failed_run_is_skipped(fake):
    fake.outcomes["train_on_one_GPU"] = Outcome(error="CUDA_ERROR_INVALID_PTX")
    found = problems()
    assert "built for this GPU" in found.pop("train on one GPU")
    assert {name: text.partition(":")[0] for name, text in found.items()} == {"resume": "skipped", "export": "skipped"}


def test_the_driver_and_the_environment(fake, monkeypatch):
    fake.nvidia_smi("echo 'Card, 470.82.01, 16384 MiB'")
    fake.shm = 64 << 20
    found = problems()
    assert "needs driver 525" in found["driver"] and "--shm-size" in found["shared memory"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    fake.outcomes["survey"] = Outcome(survey(0))
    assert "Unset CUDA_VISIBLE_DEVICES" in problems()["devices"]
    fake.nvidia_smi("echo 'Driver/library version mismatch'; exit 18")
    assert "version mismatch" in problems()["driver"]
    mixed = {"tensorflow": "2.20.0", "tf-keras": "2.19.0", "tf-models-official": "2.20.0"}
    assert diagnosis.check_versions(mixed).status == "failed"


def test_the_command_prints_lines_or_json_and_fails_with_a_check(fake, capsys):
    assert cli.main(["doctor", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["ok"] and printed["machine"]["driver"]["version"] == "550.54.15"
    fake.outcomes["resume"] = Outcome(0.5)
    assert cli.main(["doctor"]) == 1
    said = capsys.readouterr()
    assert "failed   resume" in said.out and "Fix: Update NVIDIA's driver" in said.out and "Failed: resume." in said.err


@pytest.mark.parametrize(
    ("ending", "words"),
    [("exit 139", "status 139.\nlast words"), ("exec sleep 60", "timed out after 2 s.\nlast words")],
)
def test_a_crash_or_a_hang_belongs_to_the_stage_that_was_running(ending, words, tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text(f"""#!/bin/sh\necho '{{"value": 1}}' > "$5"\necho last words\n{ending}\n""")
    python.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(python))
    monkeypatch.setattr(diagnosis, "TIMEOUT_S", 2)
    with diagnosis.started([("first", {}), ("second", {}), ("third", {})], tmp_path) as outcomes:
        first, second, third = outcomes()
    assert (first, third) == (Outcome(1), Outcome()) and second.error.endswith(words)
