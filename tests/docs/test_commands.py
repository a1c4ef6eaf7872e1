"""Runs the commands of the README, the tutorial and the guides as the pages spell them, on tiny data and models.

The pages share one folder. A page that uses another's run has that page's command make it, once.
"""

import contextlib
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
import rasterio
from PIL import Image

import official_ext
from official_ext import cli
from official_ext.cli.verbs import VERBS
from tests import tiny

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "docs/tutorial.md", *sorted(f"docs/guides/{p.name}" for p in ROOT.glob("docs/guides/*.md"))]
OURS = re.compile(r"(?:^official-ext |python train\.py )(.*)")
# These are not run. Our own command in one still has its flags parsed and, for `train`, its config loaded.
ONLY_PARSED = {
    r"^(pip|make) |install-horovod": "installs or builds; CI itself does that",
    r"^(horovodrun|mpirun|sbatch|export TF_CONFIG)|=multi_worker_mirrored": "needs a cluster",
    r"^(docker|tensorboard|mlflow|export MLFLOW|printf)|label-studio$": "starts or needs another program's server",
    r"--recipe=gpu": "is sized for a GPU; tests/gpu/ runs it scaled down",
    r"horovod| doctor$| tune ": "starts several TensorFlow processes; tests/distribute/, gpu/ and tuning/ run those",
    r"train --experiment=retinanet": "is Model Garden's at full size; tests/tasks/garden/ runs it scaled down",
    r"benchmarks/": "is a timing",
    r"^official-ext serve |^curl |^export OFFICIAL_EXT_TOKEN": "runs until it is stopped; tests/inference/ starts it",
}
PUBLIC_DATA = ("oxford_pet", "bccd", "cifar10", "sentinel2")
# Tracing would be most of a two-step run's time.
SHORT = {
    "trainer.train_steps": 2,
    "trainer.validation_interval": 0,
    "trainer.checkpoint_interval": 0,
    "trainer.train_tf_function": False,
    "trainer.train_tf_while_loop": False,
    "trainer.eval_tf_function": False,
}
LOAD_CONFIG_FLAGS = ("recipe", "config_file", "params_override", "data", "strategy", "workers")


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def commands(block):
    lines = re.sub(r"(\\|(?<=\|))\n", " ", block).splitlines()
    return [" ".join(line.partition(" # ")[0].split()) for line in lines]


def save(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        Path(path).write_text(content)
    else:
        Image.fromarray(content).save(path)


def save_raster(path, bands):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000)}
    with rasterio.open(path, "w", "GTiff", 32, 32, len(bands), dtype=bands.dtype, **place) as raster:
        raster.write(bands)


def write_data():
    """The folders and files that the pages name, in the layouts that they show."""
    random = np.random.default_rng(0)

    def picture():
        return cv2.resize(random.integers(0, 256, (16, 16, 3), np.uint8), (64, 64))

    cvat, tags = [], ["file,labels"]
    for n in range(12):
        split, name = "train" if n < 8 else "val", ("cat", "dog")[n % 2]
        save(f"my_classes/{split}/{name}/{n}.jpg", picture())
        save(f"scans/{name}/patient{n}_a.jpg", picture())
        save(f"scans/{name}/patient{n}_b.jpg", picture())
        save(f"my_tags/{n}.jpg", picture())
        tags.append(f"{n}.jpg,{name if n % 3 else 'cat|dog'}")
        save(f"my_masks/images/{split}/{n}.jpg", picture())
        save(f"my_masks/masks/{split}/{n}.png", random.integers(0, 3, (4, 4), np.uint8).repeat(16, 0).repeat(16, 1))
        save(f"my_objects/images/{split}/{n}.png", picture())
        save(f"my_objects/masks/{split}/{n}.png", np.uint8([[0, 1], [2, 3]]).repeat(32, 0).repeat(32, 1))
        for folder in ("my_boxes", "new_boxes"):
            save(f"{folder}/images/{split}/{n}.jpg", picture())
            save(f"{folder}/labels/{split}/{n}.txt", f"{n % 2} 0.5 0.5 0.4 0.4\n")
            save(f"{folder}/data.yaml", "{train: images/train, val: images/val, names: [cat, dog]}")
        save(f"my_export/images/{n}.jpg", picture())
        box = f'<box label="{name}" xtl="9" ytl="9" xbr="40" ybr="50"/>'
        cvat.append(f'<image id="{n}" name="{n}.jpg" width="64" height="64">{box}</image>')
        save_raster(f"my_rasters/images/scene{n}.tif", random.integers(1, 4000, (5, 32, 32), np.uint16))
        save_raster(f"my_rasters/masks/scene{n}.tif", random.integers(0, 2, (1, 32, 32), np.uint8))
    poses = ["scorer,ann,ann,ann,ann", "bodyparts,nose,nose,tail,tail", "coords,x,y,x,y"]
    for n in range(12):
        save(
            f"my_poses/labeled-data/day1/img{1000 * n}.png",
            cv2.resize(np.random.default_rng(n).integers(0, 256, (16, 16, 3), np.uint8), (64, 64)),
        )
        poses.append(f"labeled-data/day1/img{1000 * n}.png,10,{10 + n},50,40")
        save(
            f"my_ships/images/{n}.jpg",
            cv2.resize(np.random.default_rng(n).integers(0, 256, (16, 16, 3), np.uint8), (64, 64)),
        )
        save(f"my_ships/labelTxt/{n}.txt", "20 8 56 44 46 54 10 18 ship 0\n")
    save("my_poses/labeled-data/day1/CollectedData_ann.csv", "\n".join(poses))
    save("my_tags/labels.csv", "\n".join(tags))
    save("my_export/annotations.xml", f"<annotations><version>1.1</version>{''.join(cvat)}</annotations>")
    shutil.copy("my_rasters/images/scene0.tif", "scene.tif")
    save("photos/a.jpg", picture())
    save("cat.jpg", picture())
    video = cv2.VideoWriter("video.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 10, (640, 480))
    for _ in range(6):
        video.write(cv2.resize(picture(), (640, 480)))
    video.release()


def shrunk(train):
    """`train`, with a tiny model and two steps beneath the page's own overrides."""

    def call(experiment=None, **options):
        if experiment is None:  # It resumes.
            return train(**options)
        small = {**tiny.settings(experiment), **SHORT}
        del small["task.data.path"]
        if "task.feature_cache.views" in small:
            small["task.feature_cache.views"] = 1
        if options.get("recipe") == "small":  # Its backbone is not DINOv2.
            small = {key: value for key, value in small.items() if key not in tiny.DINOV2}
            small["task.model.backbone.type"] = "resnet"  # It can be made tiny.
            small.update({key: value for key, value in tiny.SMALL.items() if ".backbone." in key})
        if "task.freeze_backbone=false" in str(options.get("params_override")):
            del small["task.feature_cache.views"]
        if options.get("tile_size"):
            options["tile_size"] = 48
        if options.get("data") in PUBLIC_DATA:
            options["data"] = "demo"
        options.update(epochs=None, steps=None, batch_size=None, image_size=None)
        options["workers"] = None  # A process that has started TensorFlow cannot add logical devices.
        own = options.get("params_override") or []
        options["params_override"] = [small, *(own if isinstance(own, list) else [own])]
        return train(experiment, **options)

    return call


def arguments_of(line):
    found = OURS.search(line)
    return found and ["train"] * ("train.py" in line) + shlex.split(found[1])


def parse(line):
    arguments = arguments_of(line)
    if line.startswith("sbatch"):
        arguments = ["train", *shlex.split(line)[3:]]
    if arguments:
        flags = VERBS[arguments[0]].flags()
        flags(arguments)
        if arguments[0] == "train":
            official_ext.load_config(flags.experiment, **{name: flags[name].value for name in LOAD_CONFIG_FLAGS})
    else:
        assert shlex.split(line)


def run(line, done):
    if any(re.search(pattern, line) for pattern in ONLY_PARSED):
        return parse(line)
    if line in done:
        return None
    for needed in re.findall(r"(?<!--model_dir=)runs/\w+", line):
        if not Path(needed).exists():
            lines = (each for page in PAGES for kind, text in blocks(page) if kind == "sh" for each in commands(text))
            run(next(each for each in lines if f"--model_dir={needed}" in each.split()), done)
    if arguments := arguments_of(line):
        assert cli.main(arguments) == 0, line
    elif line.startswith("python "):
        with mock.patch.object(sys, "argv", shlex.split(line)[1:]):
            runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        assert line.startswith("cp "), f"Run it here, or say in ONLY_PARSED why not: {line}"
        subprocess.run(shlex.split(line), check=True)
    return done.add(line)


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """Works in a stand-in for the clone, and gives the set of commands that have run there."""
    with contextlib.chdir(tmp_path_factory.mktemp("clone")), pytest.MonkeyPatch.context() as patch:
        for name in ("configs", "experiments"):
            Path(name).symlink_to(ROOT / name)
        write_data()
        patch.setattr(official_ext, "train", shrunk(official_ext.train))
        yield set()


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_run(page, done):
    for kind, text in blocks(page):
        if kind == "sh":
            for line in commands(text):
                run(line, done)
        elif kind == "python":
            exec(text, {})
        elif kind == "yaml":
            Path(re.match(r"# (\S+)\n", text)[1]).write_text(text)
    # What the page says that its commands write. A tiny run makes no report of its own.
    for name in re.findall(r"`(\w+/[\w/]*\w\.(?:html|csv|json|txt|tif))`", (ROOT / page).read_text()):
        assert Path(name).exists() or (name.endswith("/report.html") and Path(name).with_name("params.yaml").exists())
