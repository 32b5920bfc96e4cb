"""One map-style dataset per domain, from mosaicml-streaming's MDS folders, local or remote."""

from domainloss._extras import require

require("domainloss.adapters.streaming", streaming="streaming")

from domainloss.adapters.streaming.opening import open_domains  # noqa: E402

__all__ = ["open_domains"]
