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
from triton.compiler import ASTSource

from domainloss.kernels import triton_backend

FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def variants():
    for name, dense, tokens in itertools.product(FLOATS, [True, False], [8, 8192]):
        logits = torch.empty(1, tokens, 50257, 1 if dense else 2, dtype=FLOATS[name], device="meta")[..., 0]
        types = {"logits": f"*{name}", "labels": "*i64", "out": "*fp32"}
        yield triton_backend.losses_kernel, types, triton_backend.losses_options(logits)
    # Each dtype once: they differ only in the conversion after a load.
    dtypes = zip([*FLOATS, "fp64"], ["i64", "i32", "u8", "i16"], strict=True)
    for (name, integer), (length, has_bytes) in zip(dtypes, itertools.product([2048, 8], [True, False]), strict=True):
        types = {"sums": "*fp64", "losses": f"*{name}", **dict.fromkeys(["labels", "ids", "sizes"], f"*{integer}")}
        types["last_label"] = "i32" if has_bytes else "i64"
        yield triton_backend.sums_kernel, types, triton_backend.sums_options(length, has_bytes)


def stack_bytes(cubin):
    tool = next(Path(triton.__file__).parent.rglob("cuobjdump"))
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def main(architecture):
    for kernel, types, constants in variants():
        options = {"num_warps": constants.pop("num_warps")}
        signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
        built = triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", architecture, 32), options)
        facts = {"kernel": kernel.__name__, "ptx": built.asm["ptx"], "stack": stack_bytes(built.asm["cubin"])}
        print(json.dumps({**facts, **constants}))
