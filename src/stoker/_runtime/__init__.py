"""A graph in the user's process: its table of variants, how that is filled, and the statistics."""
