"""Images with no label: either they hold nothing, or nobody has labelled them yet. `task.data.missing_labels` says."""

import os
from collections.abc import Sequence

from official_ext.data.source import Problem, Request

BACKGROUND, SKIP = "background", "skip"
KEY = "task.data.missing_labels"
# Data sets add up to a tenth or so of empty images on purpose. In a small split, two may be more than that.
USUAL_SHARE, _USUAL_COUNT = 0.2, 2
# A person or a converter lists the images that are meant, unlike a tool, which lists all that were uploaded.
LISTED_SHARE = 0.5


def advice() -> str:
    return (
        f"If they show none of the classes, add --params_override={KEY}={BACKGROUND}. If they are not labelled"
        f" yet, leave them out with --params_override={KEY}={SKIP}."
    )


def apply(
    request: Request, unlabelled: Sequence[str], total: int, lack: str, usual_share: float = USUAL_SHARE
) -> tuple[dict[str, str], list[Problem]]:
    """The reason for each image that is to be left out, and a problem if only the user can tell what they are.

    Args:
        unlabelled: Those of a split's `total` images that have no label. The ones not left out are background.
        lack: What they lack, as in "no label file".
    """
    if request.missing_labels == SKIP:
        return dict.fromkeys(unlabelled, f"{lack}, and {KEY} is {SKIP}"), []
    are_few = len(unlabelled) <= max(usual_share * total, _USUAL_COUNT)
    detail = f"{len(unlabelled):,} of {total:,} images with {lack}"
    if are_few or request.missing_labels == BACKGROUND or request.follows("unlabelled_as_background", detail):
        return {}, []
    message = f"{len(unlabelled):,} of {total:,} images have {lack}, such as {os.path.basename(unlabelled[0])}."
    return dict.fromkeys(unlabelled, lack), [Problem(os.path.dirname(unlabelled[0]), f"{message} {advice()}")]
