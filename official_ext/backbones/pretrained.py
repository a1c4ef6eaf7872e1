"""timm's weights, from Hugging Face or a local file, without PyTorch."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from official_ext.backbones.layers import ConvNorm
from official_ext.common.errors import UserError
from official_ext.common.logs import log

_FILE = "model.safetensors"
_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+")
_WAYS_OUT = (
    "Point task.model.backbone.pretrained to a local safetensors file, or train from scratch with"
    " --params_override=task.model.backbone.pretrained=null"
)


def _download(repository: str) -> str:
    import huggingface_hub

    # A copy that is here already is used as it is: no request, and the same weights as last time.
    cached = huggingface_hub.try_to_load_from_cache(repository, _FILE)
    if isinstance(cached, str):
        return cached
    log.info("Downloading %s from Hugging Face.", repository)
    try:
        return str(huggingface_hub.hf_hub_download(repository, _FILE))
    except Exception as error:  # The hub's and its HTTP client's errors share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise UserError(f"The pretrained weights {repository} cannot be downloaded ({cause}). {_WAYS_OUT}") from None


def read(name: str) -> dict[str, np.ndarray]:
    """The tensors of a local file or folder, or of a Hugging Face repository."""
    path = Path(name).expanduser()
    if not path.exists() and _REPOSITORY.fullmatch(name) and path.suffix != ".safetensors":
        path = Path(_download(name))
    try:
        return dict(safetensors.numpy.load_file(path / _FILE if path.is_dir() else path))
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"The pretrained weights {name} cannot be read ({error}). {_WAYS_OUT}") from None


def load(name: str, layers: Iterable[tuple[ConvNorm, str, str]]) -> None:
    """Fills each layer from the tensors under its convolution's and its norm's names."""
    tensors = read(name)
    stages = set()
    for layer, conv, norm in layers:
        stages.add(conv.partition(".")[0])
        variables = {
            f"{conv}.weight": layer.conv.kernel,
            f"{norm}.weight": layer.norm.gamma,
            f"{norm}.bias": layer.norm.beta,
            f"{norm}.running_mean": layer.norm.moving_mean,
            f"{norm}.running_var": layer.norm.moving_variance,
        }
        for key, variable in variables.items():
            value = tensors.pop(key, np.empty(0))
            value = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value
            if value.shape != tuple(variable.shape):
                raise _misfit(name, key)
            variable.assign(value.astype(np.float32))
    if unused := [key for key in tensors if key.partition(".")[0] in stages and "num_batches" not in key]:
        raise _misfit(name, min(unused))
    log.info("Loaded the backbone from %s.", name)


def _misfit(name: str, key: str) -> UserError:
    return UserError(
        f"The pretrained weights {name} do not fit the backbone, at {key}: check its model_id, and that its"
        f" width is 64. {_WAYS_OUT}"
    )
