"""Kept for pickles: see `wrappers`."""
