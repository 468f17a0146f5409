"""The formats in which a weight may be kept."""
