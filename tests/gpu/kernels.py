"""What a traced graph would meet on a GPU. TensorFlow's wheel registers its GPU kernels even where there is none."""

import functools
import itertools

import tensorflow as tf
from tensorflow.python.framework import kernels

# Their GPU kernels raise UnimplementedError under determinism, going by the messages in TensorFlow 2.20's library.
REFUSE_DETERMINISM = {
    *("AdjustContrast", "AdjustContrastv2", "Bincount", "DenseBincount", "DebugNumericSummaryV2", "Timestamp"),
    *("CropAndResizeGradBoxes", "CropAndResizeGradImage", "Dilation2DBackpropFilter", "Dilation2DBackpropInput"),
    *("FakeQuantWithMinMaxVarsGradient", "FakeQuantWithMinMaxVarsPerChannelGradient", "MaxPoolGradWithArgmax"),
    *("ResizeNearestNeighborGrad", "SparseSoftmaxCrossEntropyWithLogits", "SoftmaxCrossEntropyWithLogits"),
    *("SparseTensorDenseMatMul", "Svd"),
}
# These compute nothing, wherever their tensor is.
VIEWS = {"Identity", "IdentityN", "Reshape", "ExpandDims", "Squeeze", "EnsureShape", "StopGradient"}
# Shapes and indices belong on the host. More values than this are data.
MOST_ON_THE_HOST = 64


def with_nested(operations):
    """The ops, and those in the branches, loops and functions that they call."""
    for op in operations:
        yield op
        for value in op.node_def.attr.values():
            for name in filter(None, [value.func.name, *(each.name for each in value.list.func)]):
                yield from with_nested(op.graph._get_function(name).graph.get_operations())


@functools.cache
def _registered(op_type):
    found = kernels.get_registered_kernels_for_op(op_type).kernel
    return [each for device in ("GPU", "DEFAULT") for each in found if each.device_type == device and not each.label]


def gpu_kernel(op):
    def allows(constraint):
        value = op.node_def.attr[constraint.name]
        return {*(value.list.type or filter(None, [value.type]))} <= {*constraint.allowed_values.list.type}

    return next((each for each in _registered(op.type) if all(map(allows, each.constraint))), None)


def _computes_on_the_host(op, kernel):
    """Many int32 kernels are registered for the GPU, but copy their data to the CPU and compute there."""
    on_host = {each.name for each in op.op_def.output_arg} & set(kernel.host_memory_arg)
    sizes = [each.shape.num_elements() or 0 for each in op.outputs]
    return bool(on_host and op.inputs) and op.type not in VIEWS and max(sizes, default=0) > MOST_ON_THE_HOST


def _refuses_determinism(op):
    if op.type.startswith("FusedBatchNormGrad"):
        return not op.get_attr("is_training")
    is_unseeded = "seed2" in op.node_def.attr and not (op.get_attr("seed") or op.get_attr("seed2"))
    return op.type in REFUSE_DETERMINISM or is_unseeded


def problems(operations):
    """A line for each kind of op that would leave the GPU, or fail there under `runtime.deterministic`."""
    found = {}
    for op in with_nested(operations):
        types = ", ".join(dict.fromkeys(each.dtype.name for each in itertools.chain(op.inputs, op.outputs)))
        if (kernel := gpu_kernel(op)) is None:
            found[f"{op.type}({types}) has no GPU kernel"] = op.name
        elif _computes_on_the_host(op, kernel):
            found[f"{op.type}({types}) computes on the host"] = op.name
        elif _refuses_determinism(op):
            found[f"{op.type}({types}) refuses determinism"] = op.name
    return [f"{what}, at {name}" for what, name in found.items()]


def problems_of(function, *inputs):
    return problems(tf.function(function, autograph=False).get_concrete_function(*inputs).graph.get_operations())
