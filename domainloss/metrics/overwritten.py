"""Detects logits that a fused loss has replaced with their gradient, which would give a plausible but wrong loss."""

import torch
from torch import Tensor

from domainloss.kernels.dtensors import is_replicated, whole

_SAMPLED_ROWS = 8


def check_not_overwritten(logits: Tensor, labels: Tensor, ignore_index: int) -> bool:
    """Raise if the logits are gradients. Returns whether there was a scored token to judge by. One host sync or more.

    The gradient is a multiple of ``softmax - one_hot(label)``: the label holds half of a row's absolute sum, and is
    negative. Real logits do not look like that, however small and centred they are.
    """
    if not is_replicated(logits):
        return False  # a part of a row shows nothing
    logits, labels, vocab_size = whole(logits), whole(labels), logits.shape[-1]
    labels = labels.to(logits.device, torch.int64)
    positions = ((labels != ignore_index) & (labels >= 0) & (labels < vocab_size)).nonzero()
    if len(positions) == 0:
        return False
    sample = tuple(positions[:: -(-len(positions) // _SAMPLED_ROWS)].T)
    rows = logits.detach()[sample].float()
    at_label = rows.gather(1, labels[sample][:, None])[:, 0]
    size = rows.abs().sum(dim=1)
    # In a real vocabulary, leave room for label smoothing and underflow. In a toy one, chance would fill that room.
    fits = -at_label >= 0.35 * size
    if vocab_size < 64:
        fits = (rows.sum(dim=1).abs() <= 0.01 * size) & ((size + 2 * at_label).abs() <= 0.01 * size)
    if vocab_size > 2 and bool(fits.all() & (size > 0).any() & size.isfinite().all()):
        raise ValueError(
            "The logits have been overwritten with their gradient, so any loss read from them would be wrong. A fused "
            "cross-entropy does this to save memory. Turn it off (Liger: `cross_entropy=False`; flash-attn: "
            "`inplace_backward=False`; Unsloth: use the model's standard loss), or pass its per-token losses to "
            "`DomainCrossEntropy.update_losses`."
        )
    return True
