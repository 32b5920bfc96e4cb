"""From eval losses to sampling proportions."""

from domainloss.mixing.guard import Guard
from domainloss.mixing.mixer import Decision, Mixer
from domainloss.mixing.no_targets import ByPerplexity, ByProgress
from domainloss.mixing.rules import ExcessLoss, Rule
from domainloss.mixing.sizes import size_proportions
from domainloss.mixing.targets import fit_target_loss

__all__ = [
    "ByPerplexity",
    "ByProgress",
    "Decision",
    "ExcessLoss",
    "Guard",
    "Mixer",
    "Rule",
    "fit_target_loss",
    "size_proportions",
]
