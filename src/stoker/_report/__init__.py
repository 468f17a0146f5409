"""Statistics and progress."""
