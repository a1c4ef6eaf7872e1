import logging
import os
import subprocess
import sys

import pytest
import tensorflow as tf

from official_ext.common.logs import VERBOSE, quietly

CHATTER = (
    "WARNING: All log messages before absl::InitializeLog() is called are written to STDERR\n"
    "I0000 00:00:1766976000.123456    4242 gpu_device.cc:2020] Created device /device:GPU:0\n"
    "2026-01-02 03:04:05.678901: W tensorflow/core/framework/local_rendezvous.cc:407] OUT_OF_RANGE\n"
    "\t [[{{node IteratorGetNext}}]]\n\t [[IteratorGetNext/_2]]\n"
    "W0000 00:00:1766976000.123456    4242 op_kernel.cc:1844] CANCELLED: two\nlines\n\n\t [[{{node PyFunc}}]]\n"
    "2026-01-02 03:04:05.678901: E external/cuda_platform.cc:51] failed call to cuInit: UNKNOWN ERROR (303)\n"
)
ERROR = (
    "2026-01-02 03:04:05.678901: E tensorflow/core/grappler/meta_optimizer.cc:961] layout failed\n\t [[{{node A}}]]\n"
)


def test_chatter_goes_and_the_rest_stays(capfd, caplog, monkeypatch):
    monkeypatch.delenv(VERBOSE, raising=False)
    monkeypatch.setattr(logger := logging.getLogger("tensorflow"), "handlers", [caplog.handler])
    with pytest.raises(KeyError), quietly(), quietly():
        os.write(2, f"{CHATTER}{ERROR}mine, with no end of line".encode())
        logger.warning("retracing")
        logger.error("broken")
        raise KeyError
    os.write(2, CHATTER.encode())
    logger.warning("afterwards")
    assert capfd.readouterr().err == f"{ERROR}mine, with no end of line{CHATTER}"
    assert {each.msg for each in caplog.records if each.name == "tensorflow"} == {"broken", "afterwards"}
    monkeypatch.setenv(VERBOSE, "1")
    with quietly():
        os.write(2, CHATTER.encode())
    assert capfd.readouterr().err == CHATTER


def test_the_last_words_of_a_crash_show():
    program = (
        f"import os\nfrom {quietly.__module__} import *\nwith quietly(): os.write(2, b'F!'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).stderr == b"F!"


def test_the_end_of_an_input_inside_a_graph_leaves_no_line(capfd, monkeypatch):
    monkeypatch.delenv(VERBOSE, raising=False)
    with quietly(), pytest.raises(tf.errors.OutOfRangeError):
        batches = iter(tf.data.Dataset.range(0))
        tf.function(lambda: next(batches) + 1)()
    assert not capfd.readouterr().err
