"""The metric, its report and the running window."""

from domainloss.metrics.cross_entropy import DomainCrossEntropy
from domainloss.metrics.report import Report
from domainloss.metrics.result import DomainResult
from domainloss.metrics.running import RunningLoss

__all__ = ["DomainCrossEntropy", "DomainResult", "Report", "RunningLoss"]
