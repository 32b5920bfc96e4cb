"""Compile every variant of the Triton kernels with no GPU. It must run in a process without the interpreter."""

import itertools
import json
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from domainloss.kernels import triton_backend
from domainloss.kernels.layout import Batch
from domainloss.kernels.triton_launch import Kernel

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def variants():
    """The arguments of ``Kernel.launch``, as the backend gives them."""
    with mock.patch.object(Kernel, "launch", autospec=True) as launch:
        labels, out = torch.empty(1, 8, dtype=torch.long), torch.empty(3, 1, 8)
        for dtype, step in itertools.product(FLOATS, [1, 2]):
            logits = torch.empty(1, 8, 18, dtype=dtype)[..., ::step]
            triton_backend.token_losses(logits, labels, out[0], -100, False)
            if step == 1 or dtype == torch.bfloat16:
                triton_backend.partial_sums(logits, labels, out, 0)
        # Every shape, with each other dtype once: they differ only in the conversion after a load.
        for length, has_bytes, has_sequences, dtype, integer in [
            (2048, False, False, torch.float32, torch.int64),
            (2048, False, True, torch.bfloat16, torch.int32),
            (2048, True, False, torch.float32, torch.int64),
            (2048, True, True, torch.float32, torch.int64),
            (8, False, False, torch.float32, torch.int64),
            (8, False, True, torch.float64, torch.int16),
            (8, True, False, torch.float16, torch.uint8),
            (8, True, True, torch.float32, torch.int64),
        ]:
            sums, ids = torch.empty(3, 9, dtype=torch.float64), torch.empty(2, length, dtype=integer)
            optional = [ids if given else None for given in (has_bytes, has_sequences)]
            triton_backend.accumulate(sums, Batch(ids.to(dtype), ids, ids, *optional, 8, -100, True))
    return [call.args for call in launch.call_args_list]


def resources(cubin):
    tool = next(Path(triton.__file__).parent.rglob("cuobjdump"))
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    return {name.lower(): int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("STACK", "REG")}


def specialisations(function, tensors, integers, constants, target):
    """The binaries that the JIT would ask for, over integers and addresses of every kind that it tells apart."""
    bind = create_function_from_signature(function.signature, function.params, make_backend(target))
    keys = set()
    for offset, integer in enumerate([1, 16, 17, -100, 2**31, 2**63 - 1]):
        moved = [None if tensor is None else tensor.new_empty(32)[offset:] for tensor in tensors]
        keys.add(tuple(bind(*moved, *[integer] * len(integers), *constants)[1]))
    return keys


def main(architecture):
    target = GPUTarget("cuda", architecture, 32)
    for kernel, _, *arguments in variants():
        keys = specialisations(kernel.function, *arguments, target)
        bound = dict(zip(kernel.function.arg_names, min(keys, key=str), strict=True))
        signature = {name: kind for name, (kind, _) in bound.items()}
        constants = {name: value for name, (kind, value) in bound.items() if kind == "constexpr"}
        built = triton.compile(ASTSource(kernel.function, signature, constants), target, kernel.options)
        facts = {"kernel": built.name, "ptx": built.asm["ptx"], **resources(built.asm["cubin"])}
        print(json.dumps({**facts, "specialisations": len(keys), **constants}))
