"""Timing a model in eager and with each option that trades accuracy for speed."""
