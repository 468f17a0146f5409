"""IREE: one module for all sizes, which runs with iree-base-runtime alone."""
