"""Latency of one image through each export format, and of ICNet against PSPNet.

    python experiments/benchmarks/latency.py            both networks on ResNet-50 at 512 x 1024
    python experiments/benchmarks/latency.py RUN...     your own runs, at their input size

A time is from a uint8 array to the outputs as arrays, so it holds the pre- and post-processing. With no RUN, each
network is trained for one step on the demo data: its weights do not alter the time. Prints a JSON line for each
export, then a table. Run it on a quiet machine.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import official_ext

FORMATS = ["saved_model", "onnx", "tflite", "tflite-float16", "tflite-int8"]
WARM_UP_CALLS = 3
RASTER_SIZE = (512, 512)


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


def time_export(run: Path, name: str, folder: Path, calls: int) -> dict[str, Any]:
    form, _, quantize = name.partition("-")
    quantised: dict[str, Any] = {"quantize": quantize, "max_score_drop": 1} if quantize else {}
    official_ext.export(run, export_dir=folder, format=form, **quantised)
    model = official_ext.load_model(folder)
    size = model.metadata["network_input_size"] or RASTER_SIZE
    batch = np.random.default_rng(0).integers(0, 256, (1, *size, model.metadata["channels"]))
    batch, times = batch.astype(model.metadata["dtype"]), []
    for _ in range(WARM_UP_CALLS + calls):
        start = time.perf_counter()
        model.run_batch(batch)
        times.append(1000 * (time.perf_counter() - start))
    return {
        "model": run.name,
        "format": name,
        "image": "x".join(map(str, size)),
        "median_ms": round(statistics.median(times[WARM_UP_CALLS:]), 2),
        "least_ms": round(min(times[WARM_UP_CALLS:]), 2),
        "megabytes": round(sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="*", metavar="RUN")
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--calls", type=int, default=20, help="Timed calls of each export.")
    parser.add_argument("--size", type=int, nargs=2, default=[512, 1024], help="With no RUN: the height and width.")
    parser.add_argument("--resnet", type=int, default=50, help="With no RUN: the backbone's depth.")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for run in options.runs or [untrained_run(network, folder, options) for network in ("icnet", "pspnet")]:
            for form in options.formats:
                rows.append(time_export(run, form, folder / "export", options.calls))
                print(json.dumps(rows[-1]), flush=True)
    for cells in (rows[0], *(row.values() for row in rows)):
        print("".join(f"{cell:>16}" for cell in cells))
    if not options.runs:
        for icnet, pspnet in zip(rows, rows[len(options.formats) :], strict=False):
            print(f"{icnet['format']}: ICNet is {pspnet['median_ms'] / icnet['median_ms']:.1f} times as fast as PSPNet")


if __name__ == "__main__":
    main()
