"""The graph as data: its model, encoding, key and wire messages. Imports no torch."""
