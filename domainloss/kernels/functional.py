"""The entry points: they bring tensors into the one form that backends take, and are opaque to torch.compile."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from domainloss.kernels import backends, torch_backend
from domainloss.kernels.checks import check_backend, check_logits, check_options, is_distributed
from domainloss.kernels.layout import Column

_HAS_CUSTOM_OPS = hasattr(torch.library, "register_fake")  # torch 2.4


def token_losses(
    logits: Tensor, labels: Tensor, *, ignore_index: int = -100, shift_labels: bool = False, backend: str = "auto"
) -> Tensor:
    """Return the cross-entropy of each token, as float32 shaped as ``labels``, without a gradient.

    The loss is 0 where the label is ``ignore_index``, and NaN where it is out of range.

    Args:
        logits: ``[..., vocabulary]`` in float32, bfloat16 or float16, with any strides.
        labels: ``[...]``, of any integer dtype.
        ignore_index: The label of tokens that are not scored.
        shift_labels: If true, position t holds the loss of predicting ``labels[..., t + 1]``, and the last is ignored.
        backend: ``"auto"``, ``"triton"``, ``"numba"`` or ``"torch"``. One that is asked for by name never falls back.

    >>> token_losses(torch.zeros(3, 4), torch.tensor([2, -100, 4]))
    tensor([1.3863, 0.0000,    nan])
    """
    check_logits(logits, labels)
    check_options(labels, ignore_index, shift_labels)
    check_backend(backend)
    run = torch.ops.domainloss.token_losses if is_compiling() else _token_losses
    losses: Tensor = run(_local(logits), _local(labels), ignore_index, shift_labels, backend)
    return losses


def scored_losses(logits: Tensor, labels: Tensor, *, ignore_index: int) -> Tensor:
    """As ``token_losses``, but the ``torch`` backend skips ignored rows on a GPU too, for one host sync."""
    check_logits(logits, labels)
    check_options(labels, ignore_index, False)
    logits, labels = _local(logits), _local(labels)
    if is_compiling():
        return token_losses(logits, labels, ignore_index=ignore_index)
    kernels = backends.load(_choose("auto", logits, labels))
    out = _empty_losses(logits, labels)
    for piece in _pieces(logits, labels, out):
        if kernels is torch_backend:
            kernels.scored_losses(*piece, ignore_index)
        else:
            kernels.token_losses(*piece, ignore_index, False)
    return out


def accumulate(
    sums: Tensor,
    losses: Tensor,
    labels: Tensor,
    domain_ids: Tensor,
    num_bytes: Tensor | None,
    *,
    vocab_size: int | None,
    ignore_index: int,
    shift_labels: bool,
    backend: str,
) -> None:
    """Add a batch to ``sums`` in place, as ``layout`` describes. The other tensors are ``[rows, length]``."""
    run = torch.ops.domainloss.accumulate if is_compiling() else _accumulate
    sizes = None if num_bytes is None else _local(num_bytes)
    run(
        sums, _local(losses), _local(labels), _local(domain_ids), sizes, vocab_size, ignore_index, shift_labels, backend
    )


def _token_losses(logits: Tensor, labels: Tensor, ignore_index: int, shift_labels: bool, backend: str) -> Tensor:
    kernels = backends.load(_choose(backend, logits, labels))
    out = _empty_losses(logits, labels)
    for piece in _pieces(logits, labels, out):
        kernels.token_losses(*piece, ignore_index, shift_labels)
    return out


def _accumulate(
    sums: Tensor,
    losses: Tensor,
    labels: Tensor,
    domain_ids: Tensor,
    num_bytes: Tensor | None,
    vocab_size: int | None,
    ignore_index: int,
    shift_labels: bool,
    backend: str,
) -> None:
    batch = [losses, labels, domain_ids] if num_bytes is None else [losses, labels, domain_ids, num_bytes]
    # Compiled kernels do not check bounds, so a slip here would corrupt memory.
    if sums.dtype != torch.float64 or sums.shape[1:] != (len(Column),) or not len(sums) or not sums.is_contiguous():
        raise ValueError(f"sums is {sums.dtype} {tuple(sums.shape)}; expected contiguous float64 in the sums' layout")
    if labels.ndim != 2 or any(tensor.shape != labels.shape or tensor.device != sums.device for tensor in batch):
        found = ", ".join(f"{tuple(tensor.shape)} on {tensor.device}" for tensor in batch)
        raise ValueError(f"the batch's tensors are {found}; expected one shape [rows, length] on {sums.device}")
    kernels = backends.load(_choose(backend, sums, *batch))
    if shift_labels:
        losses, labels, domain_ids = losses[:, :-1], labels[:, 1:], domain_ids[:, 1:]
        num_bytes = None if num_bytes is None else num_bytes[:, 1:]
    if labels.numel():
        # Only this mode may write both to ordinary sums and to sums that were made under it.
        with torch.inference_mode():
            kernels.accumulate(sums, losses, labels, domain_ids, num_bytes, vocab_size, ignore_index)


def is_compiling() -> bool:
    return _HAS_CUSTOM_OPS and torch.compiler.is_compiling()


def _local(tensor: Any) -> Tensor:
    if is_distributed(tensor):
        tensor = tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.to_local()
    local: Tensor = tensor.detach()
    return local


def _choose(backend: str, *tensors: Tensor) -> str:
    for tensor in tensors:
        if not _is_plain(tensor):
            if backend in ("auto", "torch"):
                return "torch"
            raise TypeError(
                f"backend {backend!r} reads memory directly, and got a {type(tensor).__name__} whose memory may "
                "not hold its values; expected a plain tensor, or backend 'auto' or 'torch'"
            )
    return backends.resolve_backend(backend, tensors[0].device)


def _is_plain(tensor: Tensor) -> bool:
    """Whether the memory at ``data_ptr()`` holds the tensor's values."""
    wrapped = torch._is_functional_tensor(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return type(tensor) is Tensor and not wrapped and not tensor.is_neg()


def _empty_losses(logits: Tensor, labels: Tensor, *_: object) -> Tensor:
    return torch.empty(labels.shape, dtype=torch.float32, device=logits.device)


def _pieces(logits: Tensor, labels: Tensor, out: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Views of the three with exactly two leading dimensions: one set, unless the logits' strides forbid it."""
    if labels.numel() == 0:
        return
    if labels.ndim < 2:
        yield from _pieces(logits[None], labels[None], out[None])
    elif labels.ndim == 2:
        yield logits, labels, out
    elif 1 in logits.shape[:2] or logits.stride(0) == logits.shape[1] * logits.stride(1):
        yield from _pieces(logits.flatten(0, 1), labels.flatten(0, 1), out.flatten(0, 1))
    else:
        for index in range(len(labels)):
            yield from _pieces(logits[index], labels[index], out[index])


if _HAS_CUSTOM_OPS:
    torch.library.define(
        "domainloss::token_losses",
        "(Tensor logits, Tensor labels, int ignore_index, bool shift_labels, str backend) -> Tensor",
    )
    torch.library.impl("domainloss::token_losses", "default", _token_losses)
    torch.library.register_fake("domainloss::token_losses", _empty_losses)
    torch.library.define(
        "domainloss::accumulate",
        "(Tensor(a!) sums, Tensor losses, Tensor labels, Tensor domain_ids, Tensor? num_bytes, SymInt? vocab_size,"
        " int ignore_index, bool shift_labels, str backend) -> ()",
    )
    torch.library.impl("domainloss::accumulate", "default", _accumulate)
    torch.library.register_fake("domainloss::accumulate", lambda *_: None)
