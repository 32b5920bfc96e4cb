"""Reading a corpus, scoring a model on it, and turning the reports into target losses."""

from domainloss._errors import InputError
from domainloss.evaluation.folders import find_domains

__all__ = ["InputError", "find_domains"]
