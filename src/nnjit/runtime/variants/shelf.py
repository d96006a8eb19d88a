"""A network's plans in the cache, and the blobs that its variants share."""

from __future__ import annotations

import dataclasses
import json
import weakref
from collections.abc import Callable
from typing import NamedTuple

from nnjit.cache import Cache, Entry, digest_of, key_of
from nnjit.compiler.graph import Array
from nnjit.plan import codec
from nnjit.plan.backend import Targets
from nnjit.plan.plan import Call, Plan
from nnjit.runtime.loading.source import Source
from nnjit.runtime.variants.building import Build
from nnjit.runtime.variants.request import Family

_SLOTS = 8
"""The variants of one family that the cache holds. Numbered keys need no index for writers to race on."""


class Shelved(NamedTuple):
    build: Build
    blobs: list[Array]
    """Keeps the shared blobs in the pool for as long as the variant lives."""
    identity: int | None
    """Tells this plan from the others in the cache; `None` if it is not there."""


class Shelf:
    def __init__(self, cache: Cache, source: Source, targets: Targets) -> None:
        backends = [(backend.name, backend._fingerprint) for backend in targets.backends]
        is_repeatable = all(fingerprint for _, fingerprint in backends) and not source.custom_ops
        self._cache = cache if is_repeatable else Cache.disabled()
        self._key = key_of(source.key, backends, sorted(targets.hints.items()), targets.options)
        self._pool: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()

    def find(self, family: Family, is_wanted: Callable[[Build, int], bool]) -> Shelved | None:
        """A cached plan for which `is_wanted(build, identity)` holds."""
        for slot in range(_SLOTS):
            if entry := self._cache.read(key_of(self._key, family, slot)):
                shelved, unseen = self._open(entry)
                if is_wanted(shelved.build, entry.checksum):
                    if entry.is_intact(unseen.values()):
                        self._pool.update({digest: entry.blobs[index] for digest, index in unseen.items()})
                        return shelved
                    self._cache.discard(key_of(self._key, family, slot))
        return None

    def keep(self, build: Build) -> Shelved:
        """Store `build`, and return it with its blobs mapped from the cache or shared with other variants."""
        if entry := self._write(build):
            shelved, unseen = self._open(entry)
            self._pool.update({digest: entry.blobs[index] for digest, index in unseen.items()})
            return shelved
        return Shelved(build._replace(plan=self._share(build.plan)), [], None)

    def is_deferred(self, family: Family) -> bool:
        """Whether an earlier load found that this family's plans need real inputs."""
        return self._cache.read(key_of(self._key, family, "deferred")) is not None

    def defer(self, family: Family) -> None:
        self._cache.write(key_of(self._key, family, "deferred"), b"")

    def _write(self, build: Build) -> Entry | None:
        if not self._cache.capacity:
            return None
        try:
            document, blobs = codec.encode(build)
        except codec.NotPlain:
            return None
        document = json.dumps([digest_of(blob.data) for blob in blobs]).encode() + b"\n" + document
        keys = [key_of(self._key, build.family, slot) for slot in range(_SLOTS)]
        evicted = keys[1 + hash(document) % (_SLOTS - 1)]  # Any but the first, which loads look for.
        key = next((key for key in keys if not self._cache.read(key)), evicted)
        entry = self._cache.write(key, document, blobs)
        return entry if entry and entry.document == document else None  # Another process may have won.

    def _open(self, entry: Entry) -> tuple[Shelved, dict[str, int]]:
        """The entry's plan, and the position of each blob that no live variant has."""
        digests, _, document = entry.document.partition(b"\n")
        blobs: list[Array] = []
        unseen: dict[str, int] = {}
        for index, digest in enumerate(json.loads(digests)):
            shared = self._pool.get(digest)
            blobs.append(entry.blobs[unseen.setdefault(digest, index)] if shared is None else shared)
        return Shelved(codec.decode(document, blobs), blobs, entry.checksum), unseen

    def _share(self, plan: Plan) -> Plan:
        """For a plan that is not cached: the same, with the blobs of live variants in place of equal ones."""

        def shared(blob: Array) -> Array:
            key = key_of(digest_of(codec.raw_bytes(blob).data), blob.dtype, blob.shape)
            return self._pool.setdefault(key, blob)

        def with_shared_blobs(call: Call) -> Call:
            program = dataclasses.replace(call.program, blobs=tuple(map(shared, call.program.blobs)))
            return call._replace(program=program)

        stages = [
            s._replace(tasks=tuple(with_shared_blobs(t) if isinstance(t, Call) else t for t in s.tasks))
            for s in plan.stages
        ]
        constants = {
            i: array if array.dtype.hasobject else shared(array) for i, array in plan.constants.items()
        }
        return plan._replace(stages=tuple(stages), constants=constants)
