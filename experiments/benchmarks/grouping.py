"""CPU time and peak memory to find groups, on generated images; or the share of changed copies of yours that is found.

python experiments/benchmarks/grouping.py --images=10000
python experiments/benchmarks/grouping.py --copies_of=oxford_pet/images
"""

import argparse
import resource
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import harness
import numpy as np

from official_ext.data.images import likeness
from official_ext.data.splits.groups import find_groups

RANDOM = np.random.default_rng(0)
COPIES_OF_EACH_KIND = 40


def mirrored(image: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.rot90(image[:, ::-1], RANDOM.integers(4)))


def cropped(image: np.ndarray) -> np.ndarray:
    height, width = (RANDOM.uniform(0.7, 0.95) * np.array(image.shape[:2])).astype(int)
    top, left = RANDOM.integers(image.shape[0] - height + 1), RANDOM.integers(image.shape[1] - width + 1)
    return cv2.resize(image[top : top + height, left : left + width], image.shape[1::-1])


def rotated(image: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), RANDOM.uniform(-15, 15), 1)
    return cv2.warpAffine(image, matrix, (width, height))


def brighter(image: np.ndarray) -> np.ndarray:
    return cv2.convertScaleAbs(image, alpha=RANDOM.uniform(0.75, 1.25))


def noisy(image: np.ndarray) -> np.ndarray:
    return np.clip(image + 8 * RANDOM.standard_normal(image.shape, np.float32), 0, 255).astype(np.uint8)


def all_at_once(image: np.ndarray) -> np.ndarray:
    return noisy(brighter(mirrored(rotated(cropped(image)))))


CHANGES: tuple[Callable[[np.ndarray], np.ndarray], ...] = (mirrored, cropped, rotated, brighter, noisy, all_at_once)


def generated() -> np.ndarray:
    layers = (RANDOM.standard_normal((cells, cells), np.float32) for cells in (4, 9, 20))
    grey = sum(cv2.resize(layer, (64, 64), interpolation=cv2.INTER_CUBIC) for layer in layers)
    return np.clip(128 + 25 * grey, 0, 255).astype(np.uint8)


def groups_of(signatures: np.ndarray) -> np.ndarray:
    count = len(signatures)
    return find_groups([f"{index}.jpg" for index in range(count)], range(count), signatures, [""] * count).numbers


def peak_mb() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def cost(count: int) -> None:
    """A tenth of the images are mirrored crops of others."""
    before, copies = peak_mb(), count // 10
    signatures = np.zeros((count, likeness.SIZE), np.uint8)
    for index in range(count - copies):
        signatures[index] = likeness.signature(image := generated())
        if index < copies:
            signatures[-copies + index] = likeness.signature(mirrored(cropped(image)))
    started = time.process_time()
    numbers = groups_of(signatures)
    harness.report(
        images=count,
        cpu_s=time.process_time() - started,
        added_peak_mb=peak_mb() - before,
        copies_found=float(np.mean(numbers[:copies] == numbers[-copies:])),
        false_joins=count - copies - len(set(numbers[:-copies].tolist())),
    )


def recall(folder: Path) -> None:
    """Each copy is also saved as a JPEG of quality 75."""
    paths = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in (".jpg", ".png"))
    count = min(len(paths), COPIES_OF_EACH_KIND * len(CHANGES))
    originals, copies = [], []
    for index, chosen in enumerate(RANDOM.permutation(len(paths))[:count]):
        image = cv2.imread(str(paths[chosen]))
        data = cv2.imencode(".jpg", CHANGES[index % len(CHANGES)](image), [cv2.IMWRITE_JPEG_QUALITY, 75])[1]
        originals.append(likeness.signature(image))
        copies.append(likeness.signature(cv2.imdecode(data, cv2.IMREAD_COLOR)))
    numbers = groups_of(np.stack(originals + copies))
    found = numbers[:count] == numbers[count:]
    shares = {change.__name__: float(found[at :: len(CHANGES)].mean()) for at, change in enumerate(CHANGES)}
    harness.report(folder=str(folder), copies=count, **shares)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--copies_of", type=Path, nargs="*", default=[])
    flags = parser.parse_args()
    for each in flags.copies_of:
        recall(each)
    if not flags.copies_of:
        cost(flags.images)
