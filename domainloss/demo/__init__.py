"""A small Composer run that shows "no data" and a guarded mixture."""
