"""MDS folders as map-style datasets, behind a shard cache. ``adapters.streaming`` downloads and decodes for them."""
