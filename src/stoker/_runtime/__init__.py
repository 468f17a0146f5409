"""Dispatch, the swap and the statistics of this process."""
