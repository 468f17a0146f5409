"""Inductor, driven as far as generated code, with the patches that correct it."""
