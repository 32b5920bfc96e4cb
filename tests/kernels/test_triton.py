"""What the compiler's output and the interpreter can show of the kernels' cost and safety, with no GPU."""

import json
import math
import random
import re
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from domainloss import DomainCrossEntropy
from domainloss.kernels import backends
from tests.kernels.reference import reference_losses, reference_sums

pytest.importorskip("triton", minversion="3.3")

interpreted = pytest.mark.parametrize("target", ["triton-cpu"], indirect=True)


def test_every_variant_compiles_to_lean_code_that_refuses_cpu_tensors(python):
    code = """
        from domainloss.kernels import resolve_backend
        from tests.kernels.compile_triton import main

        main(80)
        main(90)
        try:
            resolve_backend("triton", "cpu")
        except ValueError as error:
            print(error)
    """
    *lines, refusal = python(code, TRITON_INTERPRET="0").splitlines()
    assert "TRITON_INTERPRET=1" in refusal
    for variant, architecture in zip(map(json.loads, lines), [80] * 13 + [90] * 13, strict=True):
        ptx = variant.pop("ptx")
        assert f".target sm_{architecture}" in ptx
        assert variant["stack"] == 0, variant
        assert variant["specialisations"] == 1, variant
        # The approximate logarithm has an absolute error that would swamp a small loss.
        assert "lg2.approx" not in ptx, variant
        atomics = [set(name.split(".")) for name in re.findall(r"\b(?:atom|red)\.\S+", ptx)]
        if variant["kernel"] == "sums_kernel":
            assert not atomics, variant
            continue
        assert all(atomic & {"b64", "u64"} and "gpu" in atomic for atomic in atomics), variant
        # A part is stored before its arrival is released, and the others are read after theirs are acquired.
        assert re.search(r"(?s)st\.global.*bar\.sync.*atom\S*acq_rel.*bar\.sync.*ld\.volatile\.global", ptx), variant
        if variant["DENSE"]:
            (loop,) = [
                body for _, body in re.findall(r"(?s)(\$L__BB\w+):(?=(.*?)bra(?:\.uni)?\s+\1;)", ptx) if "ex2" in body
            ]
            assert re.findall(r"ld\.global\S*", loop) == ["ld.global.v4.b32"] * 4, variant
            assert loop.count("ex2.") == 4 * variant["WIDTH"] + 1, variant
            assert not re.search(r"bar\.sync|shfl\.", loop), variant
            # Eight programs fit in the registers of one multiprocessor.
            assert 8 * variant["LANES"] * variant["reg"] <= 2**16, variant


@dataclass
class Launch:
    kernel: str
    grid: tuple
    values_read: int = 0


@pytest.fixture
def launches(target, monkeypatch):
    """The launches that follow the probe. Their programs run in a random order, as on a GPU."""
    from triton.runtime import interpreter

    backends.resolve_backend("triton", "cpu")
    builder, seen, order = interpreter.interpreter_builder, [], []
    launch, load, place = interpreter.GridExecutor.__call__, builder.create_masked_load, builder.set_grid_idx
    shuffle = random.Random(0).shuffle

    def counted_launch(self, *args, **kwargs):
        seen.append(Launch(self.fn.__name__, self.grid))
        order[:] = np.ndindex(*(*self.grid, 1, 1)[:3])
        shuffle(order)
        with _disable_current_modes():  # the interpreter itself copies tensors
            return launch(self, *args, **kwargs)

    def counted_load(pointers, mask, *args, **kwargs):
        seen[-1].values_read += int(np.count_nonzero(mask.data))
        return load(pointers, mask, *args, **kwargs)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", counted_launch)
    monkeypatch.setattr(builder, "create_masked_load", counted_load)
    monkeypatch.setattr(builder, "set_grid_idx", lambda *_: place(*order.pop()))
    return seen


class Operators(TorchDispatchMode):
    """Records the operators of torch that do more than take a view."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        # Some views, such as reshape, copy when they must.
        if not (operator.is_view and result.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr()):
            self.names.append(operator.overloadpacket.__name__)
        return result


@interpreted
@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("has_bytes", [False, True])
@pytest.mark.parametrize("shift", ["none", "by the metric", "by views"])
@pytest.mark.parametrize("vocab_size", [11, 4099], ids=["whole rows", "split rows"])
def test_an_update_is_two_launches_and_no_torch_kernel(launches, vocab_size, shift, has_bytes, per_token):
    logits = torch.randn(2, 3, vocab_size, requires_grad=True)
    labels, ids, sizes = torch.randint(vocab_size, (2, 3)), torch.randint(2, (2, 3)), torch.randint(5, (2, 3))
    if shift == "by views":
        logits, labels, ids, sizes = logits[:, :-1], labels[:, 1:], ids[:, 1:], sizes[:, 1:]
    ids = ids if per_token else ids[:, :1].expand_as(labels)
    sizes, options = sizes if has_bytes else None, {"shift_labels": shift == "by the metric"}
    metric = DomainCrossEntropy(["a", "b"], backend="triton", **options)
    batch = logits, labels, ids if per_token else ids[:, 0], sizes
    with Operators() as operators:
        metric.update(*batch)
    assert [launch.kernel for launch in launches] == ["losses_kernel", "sums_kernel"]
    assert operators.names == (["empty"] if vocab_size == 11 else ["empty", "new_empty"])
    expected = reference_sums(2, reference_losses(logits, labels, **options), labels, ids, sizes, vocab_size, **options)
    torch.testing.assert_close(metric.sums, expected, rtol=3e-6, atol=0)


@pytest.mark.parametrize(
    ("tokens", "vocab_size", "programs"),
    [(1, 256_000, 32), (8, 128_256, 248), (32, 32_000, 224), (300, 50_257, 1200), (1024, 256_000, 1024), (3, 99, 3)],
)
def test_few_rows_are_split_to_fill_the_chip(monkeypatch, tokens, vocab_size, programs):
    kernels, grids = backends.load("triton"), []

    class Kernel:
        def __getitem__(self, grid):
            return lambda *_, **__: grids.append(grid)

    monkeypatch.setattr(kernels, "losses_kernel", Kernel())
    logits = torch.empty(1, tokens, vocab_size, dtype=torch.bfloat16, device="meta")
    kernels.token_losses(logits, logits[..., 0].long(), logits[..., 0].float(), -100, False)
    assert [math.prod(grid) for grid in grids] == [programs]


@interpreted
def test_split_rows_give_equal_bits_in_any_order_whatever_the_scratch_held(target, launches, monkeypatch):
    logits, labels = 3 * torch.randn(6, 8201), torch.tensor([0, 8200, 4100, 7, -100, 8201])
    logits[1, :8000], logits[3, 5000] = -math.inf, math.nan
    first = target.losses(logits, labels)
    torch.testing.assert_close(first.double(), reference_losses(logits, labels), rtol=3e-6, atol=0, equal_nan=True)
    kernels = backends.load("triton")
    scratch = kernels._scratch(first)
    monkeypatch.setattr(kernels, "_scratch", lambda _: scratch)
    words = scratch.view(torch.int64)
    # Replaying a graph finds the scratch as the last call left it.
    for spoil in [words.zero_, lambda: words.fill_(3), lambda: words.fill_(-1), words.random_, lambda: None]:
        spoil()
        assert torch.equal(target.losses(logits, labels).view(torch.int32), first.view(torch.int32))
    assert {launch.grid for launch in launches} == {(6, 4)}


@interpreted
def test_a_split_row_is_read_once(target, launches):
    target.losses(torch.randn(1, 50257).bfloat16(), torch.tensor([77]))
    ((_, parts),) = [launch.grid for launch in launches]
    assert parts > 1
    # Beyond the row: the label and its logit for each part, and the two results of each.
    assert launches[0].values_read == 50256 + 4 * parts


@interpreted
def test_the_probe_reaches_whole_and_split_rows(launches, monkeypatch):
    monkeypatch.setattr(backends, "_resolved", {})
    backends.resolve_backend("triton", "cpu")
    assert {launch.grid[1] > 1 for launch in launches if launch.kernel == "losses_kernel"} == {False, True}


@interpreted
@pytest.mark.parametrize("per_token", [False, True])
def test_a_thousand_domains_are_added_up_by_programs_that_all_run_at_once(target, launches, per_token):
    domains, shape = 1001, (1, 300)
    ids = torch.randint(domains, shape)
    ids[0, :4] = torch.tensor([domains - 1, 0, domains, -1])
    batch = torch.rand(shape), torch.randint(9, shape), ids if per_token else ids[:, :1].expand(shape), ids.abs()
    expected = reference_sums(domains, *batch, 8)
    torch.testing.assert_close(target.sums(domains, *batch, 8, start=1.0), expected + 1, rtol=1e-12, atol=0)
    ((programs,),) = [launch.grid for launch in launches]
    assert programs <= 129
    # A token's id is read by every program at most. The rest is read by its owner and by the counter of faults.
    reads_per_token = (programs if per_token else 2) + 2 * 3
    assert launches[0].values_read <= 300 * reads_per_token + programs + expected.numel()
