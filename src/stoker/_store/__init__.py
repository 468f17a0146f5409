"""Immutable blobs by digest, and variant records by key. Client and server share this code."""

from stoker._store.folder import Store

__all__ = ["Store"]
