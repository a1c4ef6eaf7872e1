"""Latency of one image through each export format, of ICNet against PSPNet, and of our exports against YOLO11n.

    python experiments/benchmarks/latency.py            both networks on ResNet-50 at 512 x 1024
    python experiments/benchmarks/latency.py RUN...     your own runs or exports, at their input size
    python experiments/benchmarks/latency.py RUN... --peer=yolo11n.onnx --threads=1

With --peer, runs are exported as ONNX and given an image of 480 x 640. `peers/yolo11n_onnx.py` writes the peer's file.
Our time is from a uint8 array to the outputs as arrays, so it holds the pre- and post-processing. The peer's is of its
bare network. With no RUN, each network is trained for one step on the demo data: its weights do not alter the time.
The models take turns, so that a busy machine slows all alike. Prints a JSON line for each, then a table.
"""

import argparse
import functools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import official_ext

FORMATS = ["saved_model", "onnx", "onnx-int8", "tflite", "tflite-float16", "tflite-int8"]
WARM_UP_CALLS = 3
RASTER_SIZE = (512, 512)
PEER_IMAGE_SIZE = (480, 640)


class Entrant(NamedTuple):
    facts: dict[str, Any]
    call: Callable[[], object]


def untrained_run(network: str, folder: Path, options: argparse.Namespace) -> Path:
    """The network as its paper has it, with a dilated backbone."""
    settings = {
        "task.data.demo_examples": 8,
        "task.model.input_size": options.size,
        "task.model.dilated": True,
        "task.model.last_level": 5,
        "task.model.backbone.model_id": options.resnet,
        "task.model.backbone.pretrained": None,
        "task.model.fusion_filters": 128,
        "task.model.pyramid_filters": 128,
        "task.model.detail_filters": [32, 64, 96],
        "task.train_data.global_batch_size": 2,
        "task.validation_data.global_batch_size": 1,
        "runtime.mixed_precision_dtype": None,
        "tracking.report": False,
        "tracking.sample_predictions": 0,
        "trainer.train_steps": 1,
    }
    official_ext.train(f"{network}_pets", data="demo", model_dir=folder / network, params_override=settings)
    return folder / network


def exports_of(run: Path, formats: list[str], folder: Path) -> list[Path]:
    if "export_format" in json.loads((run / "metadata.json").read_text()):
        return [run]
    for name in formats:
        form, _, quantize = name.partition("-")
        quantised: dict[str, Any] = {"quantize": quantize, "max_score_drop": 1} if quantize else {}
        official_ext.export(run, export_dir=folder / name, format=form, **quantised)
    return [folder / name for name in formats]


def ours(name: str, export: Path, options: argparse.Namespace) -> Entrant:
    model = official_ext.load_model(export)
    metadata = model.metadata
    size = PEER_IMAGE_SIZE if options.peer else metadata["network_input_size"] or RASTER_SIZE
    image = np.random.default_rng(0).integers(0, 256, (*size, metadata["channels"])).astype(metadata["dtype"])
    if options.image:
        image = np.asarray(Image.fromarray(model.read(options.image)).resize(size[::-1]))
    facts = {
        "model": name,
        "format": "-".join(filter(None, [metadata["export_format"], metadata["quantize"]])),
        "image": "x".join(map(str, size)),
        "megabytes": round(sum(path.stat().st_size for path in export.rglob("*") if path.is_file()) / 1e6, 1),
    }
    return Entrant(facts, functools.partial(model.run_batch, image[None]))


def peer(path: Path) -> Entrant:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = len(os.sched_getaffinity(0))
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # As ours, or it would slow the next in turn.
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    (given,) = session.get_inputs()
    inputs = {given.name: np.random.default_rng(0).random(given.shape, np.float32)}
    size, megabytes = "x".join(map(str, given.shape[2:])), round(path.stat().st_size / 1e6, 1)
    facts = {"model": path.stem, "format": "onnx", "image": size, "megabytes": megabytes}
    return Entrant(facts, functools.partial(session.run, None, inputs))


def timed(entrants: list[Entrant], calls: int) -> list[dict[str, Any]]:
    """`cpu_ms` is the median of all threads' CPU time, which other programs disturb least."""
    times = np.zeros((len(entrants), WARM_UP_CALLS + calls, 2))
    for turn in range(WARM_UP_CALLS + calls):
        for own, entrant in zip(times, entrants, strict=True):
            wall, cpu = time.perf_counter(), time.process_time()
            entrant.call()
            own[turn] = 1000 * (time.perf_counter() - wall), 1000 * (time.process_time() - cpu)
    rows = []
    for entrant, (wall_ms, cpu_ms) in zip(entrants, times[:, WARM_UP_CALLS:].transpose(0, 2, 1).tolist(), strict=True):
        own = {"median_ms": statistics.median(wall_ms), "least_ms": min(wall_ms), "cpu_ms": statistics.median(cpu_ms)}
        rows.append(entrant.facts | {name: round(value, 2) for name, value in own.items()})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="*", metavar="RUN")
    parser.add_argument(
        "--formats", nargs="+", choices=FORMATS, help="Of each run; by default all, or onnx with --peer."
    )
    parser.add_argument("--calls", type=int, default=20, help="Timed calls of each export.")
    parser.add_argument("--peer", type=Path, help="An ONNX file to time beside ours, and to divide their times by.")
    parser.add_argument("--threads", type=int, help="How many cores to use; by default all.")
    parser.add_argument("--image", type=Path, help="A photograph to give in place of noise, which shows no objects.")
    parser.add_argument("--size", type=int, nargs=2, default=[512, 1024], help="With no RUN: the height and width.")
    parser.add_argument("--resnet", type=int, default=50, help="With no RUN: the backbone's depth.")
    options, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    if options.threads is not None and not 1 <= options.threads <= len(cores):
        parser.error(f"--threads: must be from 1 to {len(cores)}.")
    os.sched_setaffinity(0, cores[: options.threads])  # Every runtime starts a thread for each.
    formats = options.formats or (["onnx"] if options.peer else FORMATS)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        runs = options.runs or [untrained_run(network, folder, options) for network in ("icnet", "pspnet")]
        entrants = [
            ours(run.name, export, options)
            for number, run in enumerate(runs)
            for export in exports_of(run, formats, folder / str(number))
        ]
        rows = timed(entrants + ([peer(options.peer)] if options.peer else []), options.calls)
    for row in rows:
        if options.peer:
            row["time_ratio"] = round(row["median_ms"] / rows[-1]["median_ms"], 2)
            row["cpu_ratio"] = round(row["cpu_ms"] / rows[-1]["cpu_ms"], 2)
        print(json.dumps(row))
    for cells in (rows[0], *(row.values() for row in rows)):
        print("".join(f"{cell:>16}" for cell in cells))
    if not options.runs:
        for icnet, pspnet in zip(rows[: len(formats)], rows[len(formats) :], strict=False):
            print(f"{icnet['format']}: ICNet is {pspnet['median_ms'] / icnet['median_ms']:.1f} times as fast as PSPNet")


if __name__ == "__main__":
    main()
