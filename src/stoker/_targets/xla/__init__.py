"""XLA: one executable for each concrete shape, loaded through PJRT with jaxlib alone."""
