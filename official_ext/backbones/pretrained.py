"""Pretrained weights in PyTorch's layout, from a safetensors file here or on Hugging Face, without PyTorch."""

import contextlib
import contextvars
import dataclasses
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
import tensorflow as tf
import tf_keras

from official_ext import replica
from official_ext.common import environment
from official_ext.common.errors import UserError
from official_ext.common.logs import log

Tensors = dict[str, np.ndarray]
Names = Mapping[str, tf_keras.layers.Layer | tf.Variable]

_FILE = "model.safetensors"
_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+")
_WAYS_OUT = (
    "Point task.model.backbone.pretrained to a local safetensors file, or train from scratch with"
    " --params_override=task.model.backbone.pretrained=null"
)

_NORM = {"weight": "gamma", "bias": "beta"}
_BATCH_NORM = {**_NORM, "running_mean": "moving_mean", "running_var": "moving_variance"}
_KERNEL = {"weight": "kernel", "bias": "bias"}
# For each kind of layer: its variables by PyTorch's names, and the order in which to take the axes of `weight`.
_LAYOUTS: list[tuple[Any, dict[str, str], tuple[int, ...] | None]] = [
    (tf_keras.layers.DepthwiseConv2D, {**_KERNEL, "weight": "depthwise_kernel"}, (2, 3, 0, 1)),
    (tf_keras.layers.Conv2D, _KERNEL, (2, 3, 1, 0)),  # Conv2DTranspose too
    (tf_keras.layers.Dense, _KERNEL, (1, 0)),
    (tf_keras.layers.Embedding, {"weight": "embeddings"}, None),
    (replica.BatchNorm | tf_keras.layers.BatchNormalization, _BATCH_NORM, None),
    (tf_keras.layers.LayerNormalization | tf_keras.layers.GroupNormalization, _NORM, None),
]


@dataclasses.dataclass(frozen=True)
class Weights:
    """Where pretrained weights come from.

    Attributes:
        source: A safetensors file, a folder with a `model.safetensors`, or a Hugging Face repository.
        licence: Such as `Apache-2.0`; empty if it is not known.
        revision: The repository's commit to download; None is its newest.
    """

    source: str
    licence: str = ""
    revision: str | None = None

    @classmethod
    def named(cls, name: str | None, **known: "Weights") -> "Weights | None":
        """What a `pretrained` key means: none, one of the `known` names, or else a source of the user's."""
        return known.get(name, cls(name)) if name and name != "none" else None


_loaded: contextvars.ContextVar[list[dict[str, Any]] | None] = contextvars.ContextVar("loaded", default=None)


def listing() -> contextlib.AbstractContextManager[list[dict[str, Any]]]:
    """Yields a list that gains the source, licence, revision and SHA-256 of each file that is loaded."""
    return environment.holding(_loaded, [])


def _cause_of(error: Exception) -> str:
    from huggingface_hub import errors

    # The first line of the hub's own message is only the HTTP status.
    causes = {
        errors.HFValidationError: "that is no file here, and no valid name of a repository",
        errors.GatedRepoError: "the repository is gated: accept its terms on Hugging Face, and set HF_TOKEN",
        errors.RepositoryNotFoundError: "no such repository, or a private one: check the name, or set HF_TOKEN",
        errors.RevisionNotFoundError: "the repository has no such revision",
        errors.EntryNotFoundError: f"the repository has no {_FILE}",
    }
    if isinstance(error, errors.LocalEntryNotFoundError):  # It wraps every other failure of the request.
        return " ".join(str(error.__cause__ or error).split())
    return next((text for kind, text in causes.items() if isinstance(error, kind)), " ".join(str(error).split()))


def _download(repository: str, revision: str | None) -> str:
    import huggingface_hub

    try:
        # A copy that is here already is used as it is: no request, and the same weights as last time.
        cached = huggingface_hub.try_to_load_from_cache(repository, _FILE, revision=revision)
        if isinstance(cached, str):
            return cached
        log.info("Downloading %s from Hugging Face.", repository)
        return str(huggingface_hub.hf_hub_download(repository, _FILE, revision=revision))
    except Exception as error:  # The hub's and its HTTP client's errors share no base class.
        raise UserError(
            f"The pretrained weights {repository} cannot be downloaded ({_cause_of(error)}). {_WAYS_OUT}"
        ) from None


def _locate(name: str, revision: str | None) -> Path:
    path = Path(name).expanduser()
    if not path.exists() and _REPOSITORY.fullmatch(name) and path.suffix != ".safetensors":
        path = Path(_download(name, revision))
    return path / _FILE if path.is_dir() else path


def read(name: str, revision: str | None = None) -> Tensors:
    """The tensors of a local file or folder, or of a Hugging Face repository."""
    return _read(_locate(name, revision), name)


def _read(path: Path, name: str) -> Tensors:
    try:
        return dict(safetensors.numpy.load_file(path))
    except (OSError, TypeError, safetensors.SafetensorError) as error:
        raise UserError(f"The pretrained weights {name} cannot be read ({error}). {_WAYS_OUT}") from None


def _variables(names: Names) -> dict[str, tuple[tf.Variable, tuple[int, ...] | None]]:
    """Each tensor's variable, and the order in which to take the tensor's axes."""
    found: dict[str, tuple[tf.Variable, tuple[int, ...] | None]] = {}
    for name, target in names.items():
        if isinstance(target, tf.Variable):
            found[name] = target, None
            continue
        layout = next((each for each in _LAYOUTS if isinstance(target, each[0])), None)
        if layout is None or not target.built:
            problem = "is not built" if layout else "has no known layout. Name its layers or variables one by one"
            raise UserError(f"Pretrained weights cannot fill '{name}': this {type(target).__name__} {problem}.")
        for suffix, attribute in layout[1].items():
            if (variable := getattr(target, attribute, None)) is not None:
                found[f"{name}.{suffix}"] = variable, layout[2] if suffix == "weight" else None
    return found


def load(
    weights: Weights,
    names: Names,
    convert: Callable[[Tensors], Tensors] | None = None,
    all_variables: Sequence[tf.Variable] = (),
) -> None:
    """Fills built layers and variables from a file. Nothing is changed unless all of them fit.

    A tensor that is left over is an error if its name starts as a used one does, up to the first dot: the file is
    then of a deeper network. Other parts of the file, such as its classifier, are ignored.

    Args:
        names: By the file's names. A layer takes `NAME.weight`, `NAME.bias` and so on, in PyTorch's layout.
            A variable takes the tensor `NAME` as it is.
        convert: Changes the file's tensors first.
        all_variables: To report those that `names` leaves out.
    """

    def misfit(problem: str) -> UserError:
        return UserError(
            f"The pretrained weights {weights.source} do not fit the backbone: {problem}."
            f" Check that task.model.backbone has their depth and width. {_WAYS_OUT}"
        )

    path = _locate(weights.source, weights.revision)
    tensors, variables, values = _read(path, weights.source), _variables(names), []
    try:
        tensors = convert(tensors) if convert else tensors
        for key, (variable, axes) in variables.items():
            value = tensors[key].transpose(axes) if axes and tensors[key].ndim == len(axes) else tensors[key]
            if value.shape != tuple(variable.shape):
                raise misfit(f"{key} gives the shape {list(value.shape)}, not {list(variable.shape)}")
            values.append((variable, value))
    except KeyError as error:
        raise misfit(f"they have no {error.args[0]}") from None
    parts = {key.partition(".")[0] for key in variables}
    unused = [key for key in tensors.keys() - variables.keys() if not key.endswith(".num_batches_tracked")]
    if unused := [key for key in unused if key.partition(".")[0] in parts]:
        raise misfit(f"it has no place for {min(unused)}")
    for variable, value in values:
        variable.assign(value.astype(np.float32))
    if (loaded := _loaded.get()) is not None:
        with path.open("rb") as file:
            loaded.append({**dataclasses.asdict(weights), "sha256": hashlib.file_digest(file, "sha256").hexdigest()})
    log.info("Loaded the backbone from %s%s.", weights.source, f" (licence: {weights.licence})" * bool(weights.licence))
    filled = {id(variable) for variable, _ in values}
    if fresh := [variable.name for variable in all_variables if id(variable) not in filled]:
        log.info("%d of its variables start fresh, such as %s.", len(fresh), fresh[0])
