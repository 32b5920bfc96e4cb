"""Loaders over one map-style dataset per domain."""

from domainloss.data.eval_loader import EvalLoader
from domainloss.data.mixture_loader import MixtureLoader
from domainloss.data.schedule import Schedule

__all__ = ["EvalLoader", "MixtureLoader", "Schedule"]
