"""Talking to a server, and starting the embedded one. Imports no torch."""
