"""Wiring to trainers and data formats. Each adapter needs the extra of its name."""
