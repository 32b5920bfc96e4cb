"""From logits or hidden states to token losses, and from token losses to sums per domain."""

from domainloss.kernels.backends import resolve_backend
from domainloss.kernels.checks import check_backend, check_labels
from domainloss.kernels.functional import linear_token_losses, scored_losses, token_losses

__all__ = ["check_backend", "check_labels", "linear_token_losses", "resolve_backend", "scored_losses", "token_losses"]
