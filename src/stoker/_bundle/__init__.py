"""Bundles: one file with a graph, its native code and its weights."""
