"""CPU time an image of Ultralytics' training loader, at 640 with mosaic and `cache=ram`.

It runs in this one process, so it is spared the transport that its worker processes would add.
"""

import argparse
import itertools
import os
import shutil
import tempfile
import time
from pathlib import Path

from measure import report

SIZE, BATCH, BATCHES = 640, 16, 25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder with data.yaml, as Roboflow exports it")
    source = parser.parse_args().data
    with tempfile.TemporaryDirectory(prefix="yolo-loader-") as scratch:
        os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=scratch, OMP_NUM_THREADS="1")
        import yaml
        from ultralytics import settings
        from ultralytics.cfg import get_cfg
        from ultralytics.data import build_dataloader, build_yolo_dataset

        settings.update({"sync": False})
        # It writes a file beside the labels.
        train = shutil.copytree(source / "train", Path(scratch, "train"))
        names = dict(enumerate(yaml.safe_load((source / "data.yaml").read_text())["names"]))
        config = get_cfg(overrides={"imgsz": SIZE, "cache": "ram", "mosaic": 1.0})
        data = {"names": names, "nc": len(names), "channels": 3}
        batches = iter(build_dataloader(build_yolo_dataset(config, str(train / "images"), BATCH, data), BATCH, 0))
        next(batches)
        started = time.process_time()
        images = sum(len(batch["img"]) for batch in itertools.islice(batches, BATCHES))
        spent = time.process_time() - started
    report(peer="yolo_loader", cpu_ms_an_image=1000 * spent / images)


if __name__ == "__main__":
    main()
