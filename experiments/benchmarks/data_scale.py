"""Ten times the images: the time to check and cache them, and the peak memory of an epoch of training."""

import io
import tempfile
from pathlib import Path

import harness
import numpy as np
from PIL import Image

COUNTS = (900, 9000)
BATCH = 30


def write_photographs(folder: Path, count: int) -> None:
    """JPEGs of 500 x 375 in ten class folders."""
    rng, encoded = np.random.default_rng(0), []
    for _ in range(100):
        picture = Image.fromarray(rng.integers(0, 256, (40, 50, 3), np.uint8)).resize(
            (500, 375), Image.Resampling.BICUBIC
        )
        picture.save(buffer := io.BytesIO(), "JPEG", quality=90)
        encoded.append(buffer.getvalue())
    for number in range(count):
        path = folder / f"class{number % 10}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded[number % len(encoded)])


def measure(count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        data, cache = Path(scratch, "data"), Path(scratch, "cache")
        write_photographs(data, count)
        check = [*harness.COMMAND, "check", "--experiment=vgg16_custom", f"--data={data}"]
        cold, warm = (harness.run(check, OFFICIAL_EXT_CACHE_DIR=cache) for _ in range(2))
        override = {
            "trainer": {"epochs": 1, "validation_interval": 0, "checkpoint_interval": 0},
            "task": {"train_data.global_batch_size": BATCH, "model.width": 0.0625},
        }
        train = harness.run(
            harness.train_command("vgg16_custom", data, Path(scratch, "run"), override), OFFICIAL_EXT_CACHE_DIR=cache
        )
    figures = {
        "check_s": cold.wall_s,
        "decode_s": cold.wall_s - warm.wall_s,
        "check_mb": cold.peak_mb,
        "train_mb": train.peak_mb,
    }
    harness.report(images=count, **figures)
    return figures


if __name__ == "__main__":
    few, many = map(measure, COUNTS)
    harness.report(**{f"{name}_ratio": many[name] / few[name] for name in few})
