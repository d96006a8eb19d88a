"""Checked blobs on disk, by key."""

from nnjit.cache.entry import Entry
from nnjit.cache.store import Cache, digest_of, key_of

__all__ = ["Cache", "Entry", "digest_of", "key_of"]
