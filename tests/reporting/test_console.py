import io
import types

import official_ext
from official_ext.common import logs
from official_ext.reporting.console import ConsoleProgress
from official_ext.training import callbacks


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(stream, monkeypatch):
    monkeypatch.setattr(logs, "_terminal", stream)
    progress = ConsoleProgress()
    progress(callbacks.Started(None, None, None, types.SimpleNamespace(count_params=lambda: 1234), 0, 30))
    # Ten steps each. The last takes three times as long as the one before it.
    for step, speed, wait in ((10, 1.0, 0.9), (20, 300.0, 0.1), (30, 100.0, 0.5)):
        progress(callbacks.Stepped(step, 0.25, speed))
        progress(callbacks.Summarised(step, {"images_per_second": speed, "input_wait_share": wait}))
    progress(callbacks.Ended(30, "finished"))
    return stream.getvalue()


def test_the_share_of_input_wait_is_by_time_and_leaves_out_the_first_loop(monkeypatch):
    assert "Waiting for input took 40.0% " in shown(io.StringIO(), monkeypatch)


def test_a_terminal_gets_a_bar_and_a_file_plain_lines(monkeypatch):
    plain, drawn = shown(io.StringIO(), monkeypatch), shown(Terminal(), monkeypatch)
    assert "Step 30/30: loss 0.2500, 100.0 images/s" in plain and "\r" not in plain
    assert "| 10/30" in drawn and "Step 30/30" not in drawn


def test_a_run_that_waits_for_input_is_told_once_which_setting_helps(monkeypatch):
    def said(wait):
        monkeypatch.setattr(logs, "_terminal", stream := io.StringIO())
        config = official_ext.load_config("vgg16_custom", params_override="task.train_data.stream=true")
        progress = ConsoleProgress()
        progress(callbacks.Started(None, config, None, types.SimpleNamespace(count_params=lambda: 1), 0, 3000))
        for step in (1000, 2000, 3000):
            progress(callbacks.Summarised(step, {"images_per_second": 100.0, "input_wait_share": wait}))
        return stream.getvalue()

    assert said(0.4).count("40% of the time. Raise task.train_data.num_workers") == 1 and "stream=false" in said(0.4)
    assert "num_workers" not in said(0.05)
