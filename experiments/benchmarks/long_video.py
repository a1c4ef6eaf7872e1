"""Peak memory of `official-ext predict` on a generated video, and on one ten times as long.

    python experiments/benchmarks/long_video.py RUN_OR_EXPORT

Every frame is predicted and drawn, and a detector writes all of its boxes. Prints a JSON line for each length.
"""

import argparse
import json
import tempfile
from pathlib import Path

import av
import harness
import numpy as np


def write_video(path: Path, count: int, width: int, height: int) -> None:
    """Coloured blocks that slide by."""
    blocks = np.random.default_rng(0).integers(0, 256, (height // 40 + 1, width // 40 + 1, 3), np.uint8)
    picture = blocks.repeat(40, axis=0).repeat(40, axis=1)[:height, :width]
    # A child's peak memory starts from its parent's, so this process must stay small.
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", rate=30, options={"preset": "ultrafast"})
        stream.width, stream.height = width, height
        for number in range(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(picture, 2 * number, axis=1), "rgb24")))
        container.mux(stream.encode(None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="A run or an export.")
    parser.add_argument("--frames", type=int, default=300, help="The shorter video's length.")
    parser.add_argument("--size", type=int, nargs=2, default=[640, 360], help="Width and height.")
    options = parser.parse_args()
    for count in (options.frames, 10 * options.frames):
        with tempfile.TemporaryDirectory() as name:
            write_video(video := Path(name) / "clip.mp4", count, *options.size)
            flags = [f"--output={name}/out", "--min_score=0", "--json"]
            finished = harness.run([*harness.COMMAND, "predict", options.model, video, *flags])
            assert json.loads(finished.output.splitlines()[-1])["frames"] == count
            harness.report(frames=count, peak_mb=round(finished.peak_mb), wall_s=finished.wall_s)


if __name__ == "__main__":
    main()
