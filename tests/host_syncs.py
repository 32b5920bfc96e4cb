"""Counts, on a CPU, the calls of this package that would wait for a GPU."""

import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten

import domainloss

PACKAGE = str(Path(domainloss.__file__).parent)
# These stand in for the Triton kernels, which run on a GPU instead.
CPU_KERNELS = ("numba", "torch_backend")
READS = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__", "__bool__", "equal", "allclose"}
READS |= {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount", "is_nonzero"}


class HostSyncs(TorchFunctionMode):
    """A tensor counts as on the GPU unless it was put on ``"cpu"`` by name, or made from such tensors alone."""

    def __init__(self):
        super().__init__()
        self.places = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name, frame = kwargs or {}, function.__name__, sys._getframe(1)
        while frame.f_code.co_filename.endswith(("torch/_tensor.py", "torch/overrides.py", "torch/functional.py")):
            frame = frame.f_back
        result, file = function(*args, **kwargs), frame.f_code.co_filename
        if not file.startswith(PACKAGE) or any(part in file[len(PACKAGE) :] for part in CPU_KERNELS):
            return result
        if frame.f_code.co_name == "__init__":
            return result  # a metric's state starts on the CPU, and then follows the logits
        given = tree_flatten((args, kwargs))[0]
        tensors = [each for each in given if isinstance(each, Tensor)]
        on_gpu = any(not hasattr(tensor, "on_host") for tensor in tensors)
        to_host = name == "cpu" or any(each == "cpu" for each in given if isinstance(each, str))
        to_host |= name == "copy_" and hasattr(args[0], "on_host")
        by_mask = name == "__getitem__" and any(index.dtype == torch.bool for index in tensors[1:])
        if on_gpu and (name in READS or to_host or by_mask):
            self.places.append(f"{Path(file).name}:{frame.f_lineno} {name}")
        to_gpu = name == "to" and any(isinstance(each, torch.device) for each in given)
        if isinstance(result, Tensor) and (to_host or to_gpu or (tensors and not on_gpu)):
            result = result.view_as(result) if name in ("cpu", "to") else result  # on a CPU they return their input
            if not to_gpu:
                result.on_host = True
        return result
