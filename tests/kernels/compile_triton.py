"""Compile every variant of the Triton kernels with no GPU. It must run in a process without the interpreter."""

import itertools
import json
import re
import subprocess
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from domainloss.kernels import triton_backend

FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def variants():
    for name, dense in itertools.product(FLOATS, [True, False]):
        logits = torch.empty(1, 8, 50257, 1 if dense else 2, dtype=FLOATS[name], device="meta")[..., 0]
        types = {"logits": f"*{name}", "labels": "*i64", "out": "*fp32", "scratch": "*fp32"}
        yield triton_backend.losses_kernel, types, triton_backend.losses_options(logits)
    # Every shape with the usual dtypes, and each other dtype once: they differ only in the conversion after a load.
    usual = itertools.product(["fp32"], ["i64"], [2048, 8], [True, False])
    others = [("bf16", "i32", 2048, False), ("fp16", "u8", 8, True), ("fp64", "i16", 8, False)]
    for name, integer, length, has_bytes in [*usual, *others]:
        types = {"sums": "*fp64", "losses": f"*{name}", **dict.fromkeys(["labels", "ids", "sizes"], f"*{integer}")}
        types["last_label"] = "i32" if has_bytes else "i64"
        yield triton_backend.sums_kernel, types, triton_backend.sums_options(length, has_bytes)


def resources(cubin):
    tool = next(Path(triton.__file__).parent.rglob("cuobjdump"))
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    return {name.lower(): int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("STACK", "REG")}


def specialisations(kernel, types, constants, target):
    """How many binaries a launch would ask for, over sizes of 1, 16 and 17 and aligned and misaligned tensors."""
    bind = create_function_from_signature(kernel.signature, kernel.params, make_backend(target))
    keys = set()
    for size in (1, 16, 17):
        tensors = {name: torch.empty(32)[size:] for name, kind in types.items() if kind.startswith("*")}
        keys.add(str(bind(**{**dict.fromkeys(kernel.arg_names, size), **tensors, **constants})[1]))
    return len(keys)


def main(architecture):
    target = GPUTarget("cuda", architecture, 32)
    for kernel, types, constants in variants():
        options = {name: constants.pop(name) for name in list(constants) if name.islower()}
        signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
        source = ASTSource(kernel, signature, constants)
        built = triton.compile(source, target, options | triton_backend._COMPILER_OPTIONS)
        facts = {"kernel": kernel.__name__, "ptx": built.asm["ptx"], **resources(built.asm["cubin"])}
        facts["specialisations"] = specialisations(kernel, types, constants, target)
        print(json.dumps({**facts, **constants, **options}))
