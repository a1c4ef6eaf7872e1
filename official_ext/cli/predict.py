"""Run a model on images, videos or rasters, and write its results."""

from collections.abc import Sequence

from absl import flags as absl_flags

import official_ext
from official_ext.cli import shared
from official_ext.common.errors import UserError

USAGE = "RUN_OR_EXPORT INPUT... --output=DIR [--min_score=X] [--tile_size=N] [--frame_stride=N] [--labels=FORMAT]"


def define(flags: shared.Flags) -> None:
    absl_flags.DEFINE_string("output", None, "The folder for the results.", flags)
    shared.define_min_score(flags)
    absl_flags.DEFINE_integer(
        "tile_size",
        None,
        "Cut images into tiles of this side. The default is the run's, or for rasters 512.",
        flag_values=flags,
    )
    absl_flags.DEFINE_integer(
        "batch_size", 16, "The most images that the model takes at once; 16 by default.", flag_values=flags
    )
    text = "coco, yolo, voc or label_studio: --output becomes a data set of pre-labels, the least certain first."
    absl_flags.DEFINE_string("labels", None, text, flags)
    text = "Of a video or an animation, predict every N-th frame; 1 by default."
    absl_flags.DEFINE_integer("frame_stride", 1, text, flag_values=flags)
    absl_flags.DEFINE_bool("pictures", True, "Draw overlays and boxes. --nopictures saves the time.", flags)
    text = "Keys that need no retraining, as key=value: task.nms.*, task.threshold, or a raster's task.scale and so on."
    absl_flags.DEFINE_multi_string("params_override", [], text, flags)
    text = "Replace files in --output that `predict` did not write, or that changed since. Never an input."
    absl_flags.DEFINE_bool("overwrite", False, text, flags)
    shared.define_checkpoint(flags)
    shared.define_json(flags)


def run(flags: shared.Flags, arguments: Sequence[str]) -> int:
    location, _ = shared.expect(arguments[:2], "RUN_OR_EXPORT", "INPUT")
    if not flags.output:
        raise UserError("--output is missing. Name a folder for the results.")
    keywords = shared.keywords(flags)
    with shared.only_results_on_stdout():
        result = official_ext.predict(location, arguments[1:], **keywords)
    if flags.json:
        shared.print_json(result.as_dict())
    else:
        frames = f" ({result.frames:,} frames)" if result.frames else ""
        print(f"Predicted {result.count} of {result.count + len(result.problems)} inputs{frames} into {result.output}")
        if result.least_certain:
            print("Label these first; uncertainty.csv ranks them all:", *result.least_certain, sep="\n  ")
    return UserError.exit_status if result.problems else 0
