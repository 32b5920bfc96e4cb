"""What every trainer needs, once: the tracker, the mixing controller and the log keys."""
