"""Peak memory with 24-megapixel photographs and with 20,000 classes, each command under a cap of 3 GB.

    python experiments/benchmarks/large_inputs.py [masks] [photographs] [boxes] [classes]

The models are the default ones, untrained and run for two steps: their weights do not alter the memory.
`train` includes a validation, TensorBoard's samples and the report.
"""

import argparse
import contextlib
import io
import tempfile
import threading
import time
from pathlib import Path

import harness
import numpy as np
import psutil
from PIL import Image

CAP_BYTES = 3_000_000_000
SIZES = {"train": (300, 200), "val": (6000, 4000)}
SHORT = {
    "trainer.validation_interval": 0,
    "trainer.train_steps": 2,
    "task.train_data.global_batch_size": 4,
    "task.validation_data.global_batch_size": 32,
}
UNTRAINED = {"task.model.backbone.pretrained": None}


def write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def picture(size: tuple[int, int], seed: int, classes: int = 0) -> bytes:
    """Coloured blocks as a JPEG; or, with `classes`, a mask of blocks as a PNG."""
    blocks = np.random.default_rng(seed).integers(0, classes or 256, (10, 15) if classes else (10, 15, 3), np.uint8)
    Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST).save(
        content := io.BytesIO(), "PNG" if classes else "JPEG"
    )
    return content.getvalue()


def masks(data: Path) -> tuple[str, dict[str, object], Path | None]:
    for split, size in SIZES.items():
        for index in range(2):
            write(data / f"images/{split}/{index}.jpg", picture(size, index))
            write(data / f"masks/{split}/{index}.png", picture(size, index, classes=21))
    return "icnet_custom", UNTRAINED, data / "images/val"


def photographs(data: Path) -> tuple[str, dict[str, object], Path | None]:
    for split, size in SIZES.items():
        for index in range(32):
            write(data / f"{split}/{index % 4}/{index}.jpg", picture(size, index))
    return "vgg16_custom", {}, data / "val/0"


def boxes(data: Path) -> tuple[str, dict[str, object], Path | None]:
    for split, size in SIZES.items():
        for index in range(16):
            write(data / f"images/{split}/{index}.jpg", picture(size, index))
            write(data / f"labels/{split}/{index}.txt", f"{index % 2} 0.5 0.5 0.2 0.{index + 10}\n".encode())
    return "yolo_custom", UNTRAINED, data / "images/val"


def classes(data: Path) -> tuple[str, dict[str, object], Path | None]:
    for index in range(40_000):
        write(data / f"{list(SIZES)[index % 2]}/class{index // 2}/{index}.jpg", picture((32, 32), index))
    return "vgg16_custom", {"task.model.width": 0.0625, "task.validation_data.global_batch_size": 256}, None


def enforce_cap() -> None:
    """On resident memory, as a container's is. A limit on address space would count what TensorFlow only reserves."""
    while True:
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.memory_info().rss > CAP_BYTES:
                    child.kill()
        time.sleep(0.1)


def main() -> None:
    threading.Thread(target=enforce_cap, daemon=True).start()
    cases = {case.__name__: case for case in (masks, photographs, boxes, classes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(cases))
    for name in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as temporary:
            folder, run = Path(temporary), Path(temporary) / "run"
            experiment, settings, photos = cases[name](folder / "data")
            commands = {"train": harness.train_command(experiment, folder / "data", run, SHORT | settings)}
            if photos:
                commands["export"] = [*harness.COMMAND, "export", run]
                commands["predict"] = [*harness.COMMAND, "predict", run, photos, f"--output={folder / 'found'}"]
            for verb, command in commands.items():
                finished = harness.run(command, OFFICIAL_EXT_CACHE_DIR=folder / "cache")
                # A report or a sample that runs out of memory is only warned of.
                warnings = [line for line in finished.output.splitlines() if line.lower().startswith("warning")]
                harness.report(
                    case=name, verb=verb, peak_mb=finished.peak_mb, wall_s=finished.wall_s, warnings=warnings
                )
            sizes = {"state_mb": next(run.glob("best/*.state.json")), "report_mb": run / "report.html"}
            harness.report(case=name, **{key: path.stat().st_size / 1e6 for key, path in sizes.items()})


if __name__ == "__main__":
    main()
