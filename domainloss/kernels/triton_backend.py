"""The GPU backend: one launch that sweeps each row of logits once, and one that adds the losses up by domain."""

import triton

from domainloss.kernels.triton_losses import losses_kernel, partial_sums, token_losses
from domainloss.kernels.triton_sums import accumulate

__all__ = ["accumulate", "is_interpreted", "partial_sums", "token_losses"]


def is_interpreted() -> bool:
    """Whether the kernels run in Triton's interpreter, which alone takes CPU tensors."""
    return not isinstance(losses_kernel.function, triton.JITFunction)
