"""Immutable blobs by digest, and variant records by key. Client and server share this code."""

from stoker._store.store import Store, open_store

__all__ = ["Store", "open_store"]
