"""Where metrics that version 1 pickled look for their names."""

from domainloss.domains import Domains as Domains
