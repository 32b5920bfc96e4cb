import math

import pytest
import torch

from domainloss.kernels import accumulate, token_losses

LOGITS, LABELS = torch.zeros(2, 4), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"logits": LOGITS.numpy()}, TypeError, "logits is a ndarray; expected a torch.Tensor"),
        ({"logits": LOGITS.double()}, TypeError, "logits has dtype torch.float64; expected torch.float32"),
        ({"logits": LOGITS.to_sparse()}, TypeError, "logits is a torch.sparse_coo tensor; expected a dense"),
        ({"logits": torch.zeros(())}, ValueError, r"logits has shape \(\); expected"),
        ({"logits": torch.zeros(2, 0)}, ValueError, r"logits has shape \(2, 0\); expected"),
        ({"labels": [0, 1]}, TypeError, "labels is a list; expected a torch.Tensor"),
        ({"labels": LABELS.float()}, TypeError, "labels has dtype torch.float32; expected token ids"),
        ({"labels": LABELS.bool()}, TypeError, "labels has dtype torch.bool; expected token ids"),
        ({"labels": LABELS[None]}, ValueError, r"labels has shape \(1, 2\); expected \(2,\)"),
        ({"labels": LABELS.to("meta")}, ValueError, "labels is on meta; expected cpu"),
        ({"ignore_index": None}, TypeError, "ignore_index is a NoneType; expected an int"),
        ({"ignore_index": 2**63}, ValueError, "ignore_index is 9223372036854775808; expected"),
        ({"shift_labels": "no"}, TypeError, "shift_labels is a str; expected a bool"),
        ({"logits": LOGITS[0], "labels": LABELS[0], "shift_labels": True}, ValueError, "since shift_labels is set"),
        ({"backend": "cuda"}, ValueError, "backend is 'cuda'; expected one of"),
        ({"backend": None}, TypeError, "backend is a NoneType; expected one of"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        token_losses(**{"logits": LOGITS, "labels": LABELS, **arguments})


@pytest.mark.parametrize(
    ("sums", "losses", "message"),
    [
        (torch.zeros(2, 9), torch.ones(1, 2), "expected contiguous float64"),
        (torch.zeros(2, 8).double(), torch.ones(1, 2), "expected contiguous float64"),
        (torch.zeros(2, 9).double(), torch.ones(1, 1), "expected one shape"),
    ],
)
def test_accumulate_refuses_what_a_kernel_would_overrun(sums, losses, message):
    options = {"vocab_size": 4, "ignore_index": -100, "shift_labels": False, "backend": "auto"}
    with pytest.raises(ValueError, match=message):
        accumulate(sums, losses, LABELS[None], LABELS[None], None, **options)


class Wrapper(torch.Tensor):
    """A tensor with no memory of its own, as quantised and asynchronous ones are."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        result = function(*(arg.inner if isinstance(arg, cls) else arg for arg in args), **(kwargs or {}))
        return cls(result) if function is torch.ops.aten.detach.default else result


@pytest.mark.parametrize("disguise", [Wrapper, lambda x: torch._neg_view(-x)], ids=["wrapper", "negative view"])
def test_memory_that_does_not_hold_the_values_is_never_read_directly(disguise):
    logits = disguise(torch.tensor([[math.log(3), 0, 0, 0]]))
    assert token_losses(logits, LABELS[:1]).item() == pytest.approx(0.693147)
    with pytest.raises(TypeError, match="backend 'numba' reads memory directly"):
        token_losses(logits, LABELS[:1], backend="numba")


def test_only_a_replicated_dtensor_is_taken(python, tmp_path):
    pytest.importorskip("torch", minversion="2.5")
    printed = python(f"""
        import torch, torch.distributed as dist
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
        from domainloss.kernels import token_losses

        dist.init_process_group("gloo", init_method={(tmp_path / "store").as_uri()!r}, rank=0, world_size=1)
        mesh = init_device_mesh("cpu", (1,))
        for placement in (Replicate(), Shard(1), Shard(0), Partial()):
            try:
                print(token_losses(DTensor.from_local(torch.zeros(1, 4), mesh, [placement]), torch.tensor([0])))
            except ValueError as error:
                print(error)
        dist.destroy_process_group()
    """)
    replicated, by_vocabulary, by_rows, partial = printed.splitlines()[-4:]
    assert replicated == "tensor([1.3863])"
    assert "sharded over the vocabulary" in by_vocabulary
    assert "update_losses" in by_vocabulary
    assert "to_local()" in by_rows
    assert "full_tensor()" in partial
