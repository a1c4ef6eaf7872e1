"""Loads `official-ext serve` with many clients, and compares its answers and its rate with `predict`'s.

    python experiments/benchmarks/server_load.py RUN_OR_EXPORT FOLDER_OF_IMAGES

The model is a classifier or a detector. A tenth of the requests are broken or too large. Rounds of `predict`, with
no pictures and no start-up, alternate with rounds of requests, so that both meet the same machine. The clients share
its cores with the server. Prints a JSON line for each round, and one for all.
"""

import argparse
import collections
import csv
import http.client
import io
import json
import os
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import harness
import psutil
from PIL import Image

import official_ext

MAX_BYTES, ROUNDS = 2 << 20, 10
Rows = list[dict[str, Any]]


def rows_by_file(folder: Path) -> dict[str, Rows]:
    if (folder / "predictions.json").exists():
        rows = json.loads((folder / "predictions.json").read_text())
    else:
        cells = csv.DictReader(io.StringIO((folder / "predictions.csv").read_text()))
        rows = [{key: float(cell) if key.startswith("score") else cell for key, cell in row.items()} for row in cells]
    found = collections.defaultdict(list)
    for row in rows:
        found[row.pop("file_name")].append(row)
    return found


def bad_requests(good: bytes) -> list[tuple[bytes, int]]:
    """Each with the status that it should get."""
    Image.new("1", (9000, 9000)).save(bomb := io.BytesIO(), "PNG")
    too_large = [(bomb.getvalue(), 413), (bytes(MAX_BYTES + 1), 413)]
    return [(good[: len(good) // 2], 422), (b"no image", 422), (b"", 422), *too_large]


def send(port: int, requests: list[tuple[bytes, Rows | int]]) -> list[bool]:
    """Whether each was answered as expected."""
    connection, results = http.client.HTTPConnection("127.0.0.1", port), []
    for body, expected in requests:
        connection.request("POST", "/predict", body)
        response = connection.getresponse()
        answer = json.loads(response.read())
        results.append(expected == (answer["predictions"] if response.status == 200 else response.status))
    connection.close()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="A run or an export.")
    parser.add_argument("images", type=Path, help="A folder with nothing but images.")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--requests", type=int, default=1000, help="Of each client.")
    options = parser.parse_args()
    model, paths = official_ext.load_model(options.model), sorted(options.images.iterdir())
    images, bad = [path.read_bytes() for path in paths], bad_requests(paths[0].read_bytes())
    command = [*harness.COMMAND, "serve", options.model, "--port=0", f"--max_bytes={MAX_BYTES}"]
    total, count = collections.Counter[str](), options.requests // ROUNDS
    with subprocess.Popen(command, stderr=subprocess.PIPE, env={**os.environ, "OFFICIAL_EXT_TOKEN": ""}) as process:
        try:
            assert process.stderr
            port = next(int(found[1]) for line in process.stderr if (found := re.search(rb"Serving.*:(\d+)", line)))
            server = psutil.Process(process.pid)
            harness.report(start_up_cpu_s=sum(server.cpu_times()[:2]))
            for turn in range(ROUNDS):
                with tempfile.TemporaryDirectory() as folder:
                    wall, cpu = time.monotonic(), time.process_time()
                    official_ext.predict(model, options.images, folder, pictures=False)
                    spent = {"predict_s": time.monotonic() - wall, "predict_cpu_s": time.process_time() - cpu}
                    rows = rows_by_file(Path(folder))
                good = [(image, rows[path.name]) for image, path in zip(images, paths, strict=True)]
                numbers = range(turn * options.clients * count, (turn + 1) * options.clients * count)
                requests = [bad[n // 10 % len(bad)] if n % 10 == 9 else good[n % len(good)] for n in numbers]
                shares = [requests[first : first + count] for first in range(0, len(requests), count)]
                wall, cpu = time.monotonic(), sum(server.cpu_times()[:2])
                with ThreadPoolExecutor(options.clients) as clients:
                    results = [each for share in clients.map(send, [port] * len(shares), shares) for each in share]
                spent |= {"serve_s": time.monotonic() - wall, "serve_cpu_s": sum(server.cpu_times()[:2]) - cpu}
                served = sum(isinstance(expected, list) for _, expected in requests)
                total.update(spent, predicted=len(paths), served=served, requests=len(results))
                total.update(wrong=results.count(False))
                harness.report(round=turn, **spent, memory_mb=server.memory_info().rss >> 20)
        finally:
            process.terminate()
    rates = {
        "predict_per_s": total["predicted"] / total["predict_s"],
        "serve_per_s": total["served"] / total["serve_s"],
        "predict_per_cpu_s": total["predicted"] / total["predict_cpu_s"],
        "serve_per_cpu_s": total["served"] / total["serve_cpu_s"],
    }
    harness.report(requests=total["requests"], wrong_answers=total["wrong"], **rates)


if __name__ == "__main__":
    main()
