"""Writes Ultralytics' YOLO11n as ONNX, for `latency.py --peer`. Random weights do not alter its time."""

import argparse
import contextlib
import shutil
import tempfile
from pathlib import Path

from measure import report
from yolo11n import build_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the ONNX file to write")
    parser.add_argument("--size", type=int, nargs=2, default=[640, 640], help="the input's height and width")
    arguments = parser.parse_args()
    output = arguments.output.absolute()
    with tempfile.TemporaryDirectory(prefix="yolo11n-") as name, contextlib.chdir(name):
        written = build_model(Path(name)).export(format="onnx", imgsz=arguments.size, device="cpu", opset=17)
        shutil.move(written, output)
    report(peer="yolo11n", file=str(output))


if __name__ == "__main__":
    main()
