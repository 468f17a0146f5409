"""All that runs in the caller's thread from a graph on: variants, dispatch, prepared weights."""
