"""How a graph gets its code: the store, the server, and the check before the swap."""
