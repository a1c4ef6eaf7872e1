"""Which way a score is better: as its task declares, or else as its name suggests."""

import re
from collections.abc import Collection, Mapping

from official_ext.common.errors import UserError

HIGHER, LOWER = "higher", "lower"

_ERRORS = (
    "loss losses logloss cost error errors err mistakes misses residual deviation divergence distance dist"
    " mae mse rmse msle rmsle mape smape mase medae rms huber hinge logcosh poisson l1 l2 absrel silog"
    " nll entropy crossentropy ce bce kl kld perplexity ppl brier ece crps wer cer eer fpr fnr"
    " epe nme mpjpe ade fde hausdorff hd95 assd chamfer fid lpips"
)
_MERITS = "accuracy acc precision recall f1 iou miou dice ap map ar auc pck psnr ssim r2 similarity correlation"
_BY_WORD = dict.fromkeys(_ERRORS.split(), LOWER) | dict.fromkeys(_MERITS.split(), HIGHER)
# What follows one of these is a condition, as in `share_within_distance`.
_CONDITIONS = frozenset(["at", "within", "under", "below", "above", "without", "for", "on"])
_WORD_BOUNDARY = re.compile(r"[^A-Za-z0-9]+|(?<=[a-z0-9])(?=[A-Z][a-z])|(?<=[a-z]{2})(?=[A-Z])")


def _of_words(text: str) -> str | None:
    """The last known word decides, as in `iou_loss`, but `loss_iou` is a loss too."""
    words = [word.lower() for word in _WORD_BOUNDARY.split(text) if word]
    if words[:1] == ["loss"]:
        return LOWER
    if text.lower().endswith("negative_log_likelihood"):
        return LOWER
    found = None
    for word in words:
        if word in _CONDITIONS:
            break
        found = _BY_WORD.get(word) or _BY_WORD.get(word.rstrip("0123456789")) or found
    # As in scikit-learn's `neg_mean_squared_error`.
    return HIGHER if found == LOWER and words[0] == "neg" else found


def declared_direction(name: str, declared: Mapping[str, str]) -> str | None:
    """The declaration of the score, or of its family: `iou` covers `iou/road`."""
    direction = declared.get(name) or declared.get(name.partition("/")[0])
    if direction not in (None, HIGHER, LOWER):
        raise UserError(f"The task's score_directions: '{name}' must be '{HIGHER}' or '{LOWER}', not {direction!r}.")
    return direction


def named_direction(name: str, classes: Collection[str] = ()) -> str | None:
    """The direction that a score's name implies, if any. The class in `iou/forest_loss` says nothing."""
    family, _, rest = name.partition("/")
    return _of_words(family) or (named_direction(rest, classes) if rest and rest not in classes else None)


def higher_is_better(name: str, declared: Mapping[str, str], classes: Collection[str] = ()) -> bool:
    """True for a score that is neither declared lower nor named like an error."""
    return (declared_direction(name, declared) or named_direction(name, classes)) != LOWER
