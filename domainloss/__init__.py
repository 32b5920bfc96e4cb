"""Cross-entropy per domain, and guarded updates of a data mixture."""

__version__ = "0.1.0"
