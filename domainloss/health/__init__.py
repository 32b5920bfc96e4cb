"""Why a loss is 0.0, NaN, huge or stuck. Free of any trainer; importing it does not import torch."""

from domainloss.health.batch import check_batch
from domainloss.health.finding import Cause, Finding, UnhealthyRunError
from domainloss.health.model import check_model
from domainloss.health.series import check_steps
from domainloss.health.step import Step

__all__ = ["Cause", "Finding", "Step", "UnhealthyRunError", "check_batch", "check_model", "check_steps"]
