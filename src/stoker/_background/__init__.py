"""Tasks, threads and child processes."""
