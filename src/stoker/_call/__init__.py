"""All that runs in the caller's thread before a graph: wrappers, guards, descent and gradients."""
