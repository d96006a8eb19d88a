"""A network's bounded map from guards to plans."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnjit.errors import InputError, ModelError
from nnjit.formats.tracing import Example, input_symbol
from nnjit.graph import NeedsInputs
from nnjit.plan import progress
from nnjit.plan.backend import Targets
from nnjit.plan.placement import Placement
from nnjit.runtime.boundary.feeding import Feed, default_request
from nnjit.runtime.bounded import Bounded
from nnjit.runtime.loading.source import Description, Source
from nnjit.runtime.process import host
from nnjit.runtime.running.layout import Layout
from nnjit.runtime.running.supervision import Supervisor
from nnjit.runtime.running.workspace import Workspace
from nnjit.runtime.variants import building
from nnjit.runtime.variants.building import Build
from nnjit.runtime.variants.request import Family, Request, Structure
from nnjit.runtime.variants.shelf import Shelf, Shelved
from nnjit.runtime.variants.variant import Variant, admitted_sizes, has_pinned_content

_MOST_VARIANTS = 16


class Variants:
    """Runs that find their variant take no lock. The first variant is never dropped."""

    def __init__(self, source: Source, description: Description, targets: Targets, shelf: Shelf) -> None:
        self.source, self.description, self.targets = source, description, targets
        self.linked: tuple[Variant, ...] = ()
        self._shelf = shelf
        self._by_shapes: Bounded[tuple[Request, object], tuple[tuple[Variant, Layout], ...]] = Bounded(64)
        self._warned: set[str] = set()
        self._foreseen: tuple[Placement, ...] | None = None
        self._after_fork()
        host.reset_after_fork(self)

    def prepare(self) -> tuple[Shelved, int | None] | None:
        """The plan for likely inputs, unlinked; `None` if it must wait for real ones."""
        examples = building.guessed_examples(self.description)
        if examples is None:
            return None
        family = building.family_of(default_request(self.description), examples)
        shapes = [example.shape for example in examples]
        if self._shelf.is_deferred(family):
            return None
        if found := self._shelf.find(family, lambda build, _: admitted_sizes(build, shapes) is not None):
            return found
        try:
            return self._build(family.request, examples)
        except NeedsInputs:
            self._shelf.defer(family)
            return None
        except InputError as error:  # No caller has given an input yet, so a constant is at fault.
            raise ModelError(str(error)) from error

    def foresee_placement(self) -> tuple[Placement, ...] | None:
        """While the build waits for real inputs. A user's own operators are spared made-up ones."""
        if self._foreseen is None and not self.source.custom_ops:
            request = default_request(self.description)
            try:
                model = self.source.model()
                self._foreseen = building.foresee_placement(model, self.description, request, self.targets)
            finally:
                self.source.forget_model()
        return self._foreseen

    def link(self, shelved: Shelved, identity: int | None) -> Variant:
        progress.report("linking")
        variant = Variant(shelved, identity, self.targets)
        if len(self.linked) >= _MOST_VARIANTS:
            self.linked = (self.linked[0], *self.linked[2:])
            self._by_shapes.clear()
        self.linked += (variant,)
        for message in set(variant.plan.warnings) - self._warned:
            self._warned.add(message)
            host.warn(f"{self.source.files.label}: {message}")
        return variant

    def run(
        self, feed: Feed, workspace: Workspace, supervisor: Supervisor | None
    ) -> tuple[list[Any], Structure, Variant | None]:
        """The flat outputs, their structure and the variant that computed them."""
        key = feed.request, feed.shapes
        known = self._by_shapes.get(key, ())
        for variant, layout in known:
            if (outputs := variant.run(layout, feed.arrays, workspace, supervisor)) is not None:
                if variant is not known[0][0]:  # A failed guard costs a stage, and runs resemble the last.
                    self._by_shapes.put(key, tuple(sorted(known, key=lambda pair: pair[0] is not variant)))
                return outputs, variant.build.structure, variant
        examples = building.real_examples(self.description, feed.request, feed.arrays)
        tried = [variant for variant, _ in known]
        try:
            while True:
                variant, is_new = self._next_variant(feed, examples, tried)
                if (sizes := admitted_sizes(variant.build, feed.shapes)) is not None:
                    layout = variant.layout(0, sizes)
                    if (outputs := variant.run(layout, feed.arrays, workspace, supervisor)) is not None:
                        others = [pair for pair in known if pair[0] in self.linked]
                        self._by_shapes.put(key, ((variant, layout), *others))
                        return outputs, variant.build.structure, variant
                if is_new:
                    # Chance, or a rounding unlike the reference's, took this run off the path built for it.
                    return *building.evaluate(self.source.model(), feed.request, _on_host(examples)), None
                tried.append(variant)
        except ModelError as error:
            given = ", ".join(f"{example.dtype.name}{list(example.shape)}" for example in examples)
            problem = str(error)
            for index, shape in reversed(list(enumerate(feed.shapes))):
                for axis, size in reversed(list(enumerate(shape))):
                    problem = problem.replace(input_symbol(index, axis), str(size))
            raise InputError(f"the model cannot take these inputs ({given}): {problem}") from error

    def close(self) -> None:
        for variant in self.linked:
            variant.close()
        self.linked = ()
        self._by_shapes.clear()
        self.source.close()

    def _next_variant(
        self, feed: Feed, examples: Sequence[Example], tried: list[Variant]
    ) -> tuple[Variant, bool]:
        """One that may serve `feed`: from memory, else from the cache, else newly built."""
        family = building.family_of(feed.request, examples)

        def serves(build: Build) -> bool:
            return admitted_sizes(build, feed.shapes) is not None and has_pinned_content(
                build.plan, feed.arrays
            )

        if variant := self._untried(family, tried, serves):
            return variant, False
        with self._building:
            if variant := self._untried(family, tried, serves):
                return variant, False
            seen = {variant.identity for variant in (*self.linked, *tried)}
            if found := self._shelf.find(
                family, lambda build, identity: identity not in seen and serves(build)
            ):
                return self.link(*found), False
            return self.link(*self._build(feed.request, _on_host(examples))), True

    def _untried(self, family: Family, tried: list[Variant], serves: Any) -> Variant | None:
        return next(
            (v for v in self.linked if v.build.family == family and v not in tried and serves(v.build)), None
        )

    def _build(self, request: Request, examples: Sequence[Example]) -> tuple[Shelved, int | None]:
        kept = self._shelf.keep(building.build(self.source.model(), request, examples, self.targets))
        if self.source.is_large:
            self.source.forget_model()
            host.give_back_memory()
        return kept

    def _after_fork(self) -> None:
        self._building = threading.RLock()


def _on_host(examples: Sequence[Example]) -> list[Example]:
    return [replace(example, content=np.asarray(example.content)) for example in examples]
