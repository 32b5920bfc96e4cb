"""Launches Triton kernels without the JIT's look at every argument, which takes longer than a small kernel runs."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.compiler import CompiledKernel


class Kernel:
    """A kernel whose arguments are tensors or None, then integers annotated as ``tl.int64``, then upper-case constants.

    No address or integer is specialised on. So a new size never compiles again in mid-run, and the device, the dtypes
    and the constants alone say which binary to launch.
    """

    def __init__(self, function: Callable[..., None], /, **options: int) -> None:
        names = [name for name in inspect.signature(function).parameters if not name.isupper()]
        self.function = triton.jit(function, do_not_specialize=names)
        # Fusion is the default, but Triton 3.9 warns unless it is spelled out.
        self.options = {"enable_fp_fusion": True, **options}
        self._binaries: dict[tuple[object, ...], Any] = {}

    def launch(
        self, programs: int, tensors: tuple[Any, ...], integers: tuple[int, ...], constants: tuple[int, ...]
    ) -> None:
        """Run on the first tensor's device, on that device's current stream."""
        device = tensors[0].get_device()
        # Triton launches on the current device, wherever the tensors are.
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self.launch(programs, tensors, integers, constants)
        key = (device, constants, *[None if tensor is None else tensor.dtype for tensor in tensors])
        binary = self._binaries.get(key)
        if binary is not None:
            binary[programs, 1, 1](*tensors, *integers, *constants)
            return
        binary = self.function[(programs,)](*tensors, *integers, *constants, **self.options)
        if isinstance(binary, CompiledKernel):  # the interpreter has none
            self._binaries[key] = binary
