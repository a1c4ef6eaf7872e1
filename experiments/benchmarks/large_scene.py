"""Time and peak memory of `official-ext predict` on generated 13-band scenes, up to a whole Sentinel-2 tile.

    python experiments/benchmarks/large_scene.py

The model is the reference land-cover FCN, trained for a few steps: its weights do not alter the time. The largest
scene takes 3.2 GB in the temporary folder. Prints a JSON line for each scene, then a table.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import rasterio

COMMAND = [sys.executable, "-m", "official_ext.cli"]
BANDS, BLOCK, FIELD = 13, 512, 32
REFERENCE_FCN = (
    "task.model.kernel_size=5,task.model.filters=32,task.model.decoder_filters=16,task.model.residual_blocks=0,"
    "task.model.batch_norm=false,task.model.log_bands=false"
)


def write_scene(path: Path, side: int, statistics: dict[str, Any]) -> None:
    """Square fields with noise, in the range of the training data."""
    rng = np.random.default_rng(0)
    mean, deviation = (np.float32(statistics[key])[:, None, None] for key in ("band_mean", "band_deviation"))
    noise = 0.2 * rng.standard_normal((BANDS, BLOCK, BLOCK), np.float32)
    place = {"crs": "EPSG:32630", "transform": rasterio.transform.from_origin(600_000, 4_200_000, 10, 10)}
    layout = {"tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK}
    # A child's peak memory starts from its parent's, so this process must stay small.
    with (
        rasterio.Env(GDAL_CACHEMAX=32 << 20),
        rasterio.open(path, "w", "GTiff", side, side, BANDS, dtype="uint16", nodata=0, **place, **layout) as scene,
    ):
        for _, window in scene.block_windows():
            fields = rng.standard_normal((BANDS, BLOCK // FIELD, BLOCK // FIELD), np.float32)
            values = mean + deviation * (fields.repeat(FIELD, 1).repeat(FIELD, 2) + noise)
            scene.write(values.clip(1, 65535).astype(np.uint16)[:, : window.height, : window.width], window=window)


def measure(arguments: list[str]) -> dict[str, float]:
    """Runs one command, start-up included."""
    start = time.monotonic()
    process = subprocess.Popen([*COMMAND, *arguments], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(arguments)}")
    return {
        "wall_s": round(time.monotonic() - start, 1),
        "cpu_s": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mb": round(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sides", type=int, nargs="+", default=[2745, 5490, 10980], help="The scenes' sides.")
    parser.add_argument("--format", default="run", choices=["run", "saved_model", "onnx", "tflite"])
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = folder / "run"
        overrides = f"--params_override={REFERENCE_FCN},trainer.train_steps=20"
        measure(["train", "--experiment=fcn_land_cover", "--data=demo", f"--model_dir={model}", overrides])
        statistics = json.loads((model / "metadata.json").read_text())["statistics"]
        if options.format != "run":
            measure(["export", str(model), f"--format={options.format}", f"--export_dir={folder / 'export'}"])
            model = folder / "export"
        for side in options.sides:
            write_scene(folder / "scene.tif", side, statistics)
            figures = measure(["predict", str(model), str(folder / "scene.tif"), f"--output={folder / 'out'}"])
            with rasterio.open(folder / "out" / "scene.tif") as result:
                assert result.shape == (side, side)
            rows.append({"format": options.format, "side": side, "megapixels": round(side**2 / 1e6, 1), **figures})
            print(json.dumps(rows[-1]), flush=True)
    for cells in (rows[0], *(row.values() for row in rows)):
        print("".join(f"{cell:>12}" for cell in cells))


if __name__ == "__main__":
    main()
