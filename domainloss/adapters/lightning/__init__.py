"""Guarded mixing for Lightning."""

from domainloss._extras import require

require("domainloss.adapters.lightning", lightning="lightning")

from domainloss.adapters.lightning.mixing import DynamicMixing  # noqa: E402

__all__ = ["DynamicMixing"]
