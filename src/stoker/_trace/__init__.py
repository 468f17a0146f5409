"""`stoker.compile`: a table of traces, which a forked child fills and later processes load."""
