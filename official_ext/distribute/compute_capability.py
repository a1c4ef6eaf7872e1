"""Whether TensorFlow's build and cuDNN suit a GPU's generation. This module does not load TensorFlow."""

import re
from collections.abc import Iterable, Sequence

from official_ext.common import environment

# The first compute capabilities with tensor cores for each type.
TENSOR_CORES = {"float16": (7, 0), "bfloat16": (8, 0)}
# From this release on, cuDNN has code only from this compute capability up.
_CUDNN, _NEW_CUDNN, _NEW_CUDNN_NEEDS = "nvidia-cudnn-cu12", (9, 11), (7, 5)


def _text(capability: Sequence[int]) -> str:
    return f"{capability[0]}.{capability[1]}"


def _cudnn_mismatch(gpu: str, capability: Sequence[int]) -> tuple[str, str] | None:
    version = environment.installed_version(_CUDNN) or ""
    if tuple(capability) >= _NEW_CUDNN_NEEDS or tuple(map(int, re.findall(r"\d+", version)[:2])) < _NEW_CUDNN:
        return None
    return (
        f"{gpu} has compute capability {_text(capability)}, but cuDNN {version} has code only for"
        f" {_text(_NEW_CUDNN_NEEDS)} and up, so convolutions will fail.",
        f"Install an earlier one: pip install '{_CUDNN}<{_text(_NEW_CUDNN)}'",
    )


def mismatch(gpu: str, capability: Sequence[int], built_for: Iterable[str]) -> tuple[str, str] | None:
    """The problem and its fix, if either has no kernels for the GPU. `built_for` has names such as `sm_89`."""
    built = sorted(divmod(int(found[0]), 10) for name in built_for if (found := re.search(r"\d+", name)))
    # A generation's kernels run on its later cards too.
    if not built or (tuple(capability) >= built[0] and capability[0] <= built[-1][0]):
        return _cudnn_mismatch(gpu, capability)
    problem = (
        f"{gpu} has compute capability {_text(capability)}, but this TensorFlow has kernels for"
        f" {_text(built[0])} to {_text(built[-1])}."
    )
    if tuple(capability) < built[0]:
        return problem, "Use a newer GPU, or set runtime.num_gpus=0."
    return (
        f"{problem} The driver must compile them first, which can take half an hour; RTX 50 cards fail with"
        " CUDA_ERROR_INVALID_PTX.",
        f"Install a TensorFlow that is built for sm_{capability[0]}{capability[1]}, or set runtime.num_gpus=0.",
    )


def slow_precision(gpu: str, capability: Sequence[int], dtype: str | None) -> str | None:
    """A warning, if the GPU has no tensor cores for the type that a run trains in."""
    if tuple(capability) >= (needed := TENSOR_CORES.get(dtype or "", (0, 0))):
        return None
    better = "float16" if tuple(capability) >= TENSOR_CORES["float16"] else "float32"
    return (
        f"{gpu} has compute capability {_text(capability)}, and {dtype} is fast only from {_text(needed)}."
        f" Set runtime.mixed_precision_dtype={better}."
    )
