"""Kills, full disks and hostile sizes. experiments/benchmarks/kill_drill.py kills at random moments."""

import contextlib
import errno
import json
import os
import resource
import shutil
import signal
import struct
import subprocess
import sys
import zlib

import pytest

import official_ext
from official_ext import cli
from official_ext.common import files
from official_ext.common.errors import ReportedError
from official_ext.training import callbacks
from official_ext.training.run_directory import RunDirectory
from tests import tiny
from tests.tiny import AVERAGED


def test_a_kill_in_each_phase(tiny_run, tmp_path, monkeypatch, request):
    run, cache = tmp_path / "run", tmp_path / "cache"
    monkeypatch.setenv("OFFICIAL_EXT_CACHE_DIR", str(cache))
    command = [sys.executable, "-m", "tests.kills", run, json.dumps(tiny.settings("own_task", **AVERAGED))]
    done = subprocess.run(command, cwd=request.config.rootpath, stdout=subprocess.PIPE, text=True, check=True)
    found = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("[")]
    # The phase, how its process ended, the checkpoints and validations so far, and whether it was writing a file.
    assert found == [
        ["cache writing", -signal.SIGKILL, [], [], True],
        ["start-up", -signal.SIGKILL, [], [], True],
        ["validation", -signal.SIGKILL, [2], [], False],
        ["checkpointing", -signal.SIGKILL, [2], [2], True],
        ["end of training", 0, [2, 4], [2, 4], False],
        ["export", -signal.SIGKILL, [2, 4], [2, 4], True],
    ]
    official_ext.export(run)
    assert not list(tmp_path.rglob("*.partial*"))
    unbroken = tiny_run("own_task")
    tiny.assert_same_tensors(run, unbroken)
    tiny.assert_same_tensors(run / "best", unbroken / "best")
    assert tiny.logged(run) == tiny.logged(unbroken)


@contextlib.contextmanager
def disk_that_fills():
    """Yields a function, after which a write past some bytes of any file fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_loses_nothing(tiny_run, tmp_path, capsys):
    unbroken = tiny_run("own_task")
    message = r"ckpt-4 cannot be written: File too large\. .*same command"
    with pytest.raises(ReportedError, match=message), disk_that_fills() as fill:
        listener = {"listeners": [lambda event: isinstance(event, callbacks.Saved) and fill(50_000)]}
        tiny.train("own_task", tmp_path / "run", listener, **AVERAGED)
    assert official_ext.evaluate(tmp_path / "run", checkpoint="last").metrics["num_examples"] == 5
    official_ext.train(model_dir=tmp_path / "run")
    tiny.assert_same_tensors(tmp_path / "run", unbroken)

    with pytest.raises(ReportedError, match="cache_dir"), disk_that_fills() as fill:
        fill(50_000)
        official_ext.check("own_task", params_override={"task.data.cache_dir": str(tmp_path / "cache")})
    assert not list((tmp_path / "cache").rglob("*.bin"))


@pytest.mark.parametrize("name", ["metadata.json", "params.yaml", "metrics.jsonl", "checkpoint", "report.html"])
def test_a_file_that_the_disk_has_no_room_for_is_named_and_stays_whole(name, tiny_run, tmp_path, monkeypatch):
    run = shutil.copytree(tiny_run("own_task"), tmp_path / "run")
    if name == "report.html":
        (run / name).write_text("earlier")
    before, flush = (run / name).read_bytes(), files.flush_to_disk

    def refuse(path):
        if path.name.endswith(name):
            raise OSError(errno.ENOSPC, "No space left on device")
        flush(path)

    monkeypatch.setattr(files, "flush_to_disk", refuse)
    with pytest.raises(ReportedError, match=f"{run}.* cannot be written: No space left"):
        official_ext.report(run, overwrite=True) if name == "report.html" else official_ext.train(model_dir=run)
    assert (run / name).read_bytes() == before and not list(run.rglob(".partial*"))


def test_a_row_that_was_cut_short_does_not_swallow_the_next(tmp_path):
    run = RunDirectory(tmp_path)
    with pytest.raises(ReportedError, match=r"metrics\.jsonl cannot be written"), disk_that_fills() as fill:
        fill(10)
        run.append_metrics(1, "validation", 0, {})
    run.append_metrics(2, "validation", 0, {})
    assert [row["step"] for row in run.read_metrics()] == [2]


def test_a_read_only_run_is_refused_for_training_and_still_scores(tiny_run, tmp_path, capsys, monkeypatch):
    run = shutil.copytree(tiny_run("own_task"), tmp_path / "run")
    real_open = os.open

    # Root may write anywhere, so the refusal is put where the system would make it.
    def refusing_open(path, flags, *arguments, **options):
        if str(path).startswith(str(run)) and flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(30, "Read-only file system", str(path))
        return real_open(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", refusing_open)
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert cli.main(["train", f"--model_dir={run}"]) == 2
    assert "Read-only file system. Make it writable, or copy it" in capsys.readouterr().err
    assert cli.main(["eval", str(run)]) == 0
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*")} == before


def png_of_size(side):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(bytes(10**6))) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + chunks


CAPPED = """
import resource, sys
import official_ext
from official_ext import cli
official_ext.list_experiments()
used = resource.getrusage(resource.RUSAGE_SELF)
data = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (data + (500 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(used.ru_utime + used.ru_stime) + 30,) * 2)
print([cli.main(command.split()) for command in sys.argv[1:]])
"""


@pytest.mark.slow
def test_what_is_too_large_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    entities = "".join(f'<!ENTITY e{i} "{f"&e{i - 1};" * 10}">' for i in range(1, 12))
    contents = {
        "aliases.yaml": "a0: &a0 [x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12)),
        "tag.yaml": "task: !!python/object/apply:os.mkdir [made]",
        "pictures/cat/huge.png": png_of_size(60_000),
        "pictures/dog/huge.png": png_of_size(20_000),
        "voc/JPEGImages/a.png": png_of_size(10),
        "voc/Annotations/a.xml": f'<!DOCTYPE a [<!ENTITY e0 "x">{entities}]><annotation>&e11;</annotation>',
    }
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    commands = [
        "config --experiment=icnet_pets --config_file=aliases.yaml",
        "config --experiment=icnet_pets --config_file=tag.yaml",
        "check --experiment=vgg16_custom --data=pictures",
        "check --experiment=yolo_custom --data=voc",
    ]
    done = subprocess.run([sys.executable, "-c", CAPPED, *commands], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("[2, 2, 2, 2]\n"), done.stderr
    assert all(name in done.stderr for name in ("aliases.yaml", "tag.yaml", "huge.png", "a.xml"))
    assert not (tmp_path / "made").exists()
