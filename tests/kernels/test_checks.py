import math

import pytest
import torch

from domainloss.kernels import linear_token_losses, token_losses
from tests.kernels.conftest import accumulate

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
        ({"vocab_group": [0, 1]}, TypeError, "vocab_group is a list; expected a ProcessGroup"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        token_losses(**{"logits": LOGITS, "labels": LABELS, **arguments})


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"hidden": torch.zeros(())}, ValueError, r"hidden has shape \(\); expected"),
        ({"hidden": torch.zeros(2, 3).long()}, TypeError, "hidden has dtype torch.int64"),
        ({"hidden": torch.zeros(1, 2, 3)}, ValueError, r"labels has shape \(2,\); expected \(1, 2\).* of hidden"),
        ({"weight": torch.zeros(3, 4)}, ValueError, r"weight has shape \(3, 4\); expected \[vocabulary, 3\]"),
        ({"weight": torch.zeros(0, 3)}, ValueError, r"weight has shape \(0, 3\)"),
        ({"weight": torch.zeros(12)}, ValueError, r"weight has shape \(12,\)"),
        ({"weight": torch.nn.Linear(3, 4)}, TypeError, "weight is a Linear; expected a torch.Tensor"),
        ({"weight": torch.zeros(4, 3).byte()}, TypeError, "weight has dtype torch.uint8"),
        ({"weight": torch.zeros(4, 3, device="meta")}, ValueError, "weight is on meta; expected cpu"),
        ({"bias": torch.zeros(1)}, ValueError, r"bias has shape \(1,\); expected \(4,\)"),
        ({"scale": math.nan}, ValueError, "scale is nan; expected a finite number"),
        ({"scale": None}, TypeError, "scale is a NoneType; expected a float"),
        ({"softcap": 0}, ValueError, "softcap is 0; expected a finite number, above 0, or None"),
        ({"backend": "cuda"}, ValueError, "backend is 'cuda'"),
    ],
)
def test_a_bad_head_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        linear_token_losses(**{"hidden": torch.zeros(2, 3), "weight": torch.zeros(4, 3), "labels": LABELS, **arguments})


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
