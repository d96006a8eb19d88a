"""A network's bounded map from guards to plans."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnjit.compiler.formats.tracing import Example, input_symbol
from nnjit.compiler.graph import NeedsInputs
from nnjit.compiler.placement import Placement
from nnjit.errors import InputError, ModelError
from nnjit.plan import progress
from nnjit.plan.backend import Targets
from nnjit.runtime.boundary.feeding import Feed, default_request
from nnjit.runtime.bounded import SHAPES_KEPT, Bounded
from nnjit.runtime.loading.source import Description, Source
from nnjit.runtime.process import host
from nnjit.runtime.running.layout import Layout
from nnjit.runtime.running.supervision import Supervisor
from nnjit.runtime.running.workspace import Workspace
from nnjit.runtime.variants import building
from nnjit.runtime.variants.building import Build
from nnjit.runtime.variants.examples import family_of, guessed_examples, real_examples
from nnjit.runtime.variants.request import Request, Structure
from nnjit.runtime.variants.shelf import Shelf, Shelved
from nnjit.runtime.variants.variant import Variant

_MOST_VARIANTS = 16

Results: TypeAlias = tuple[list[Any], Structure, Variant | None]
"""The flat outputs, their structure and the variant that computed them."""
_Choice: TypeAlias = tuple[Variant, Layout]


class _Candidate(NamedTuple):
    variant: Variant
    sizes: dict[str, int] | None
    """`None` if its guards refuse the very inputs that it was built for."""
    is_new: bool


class Variants:
    """Runs that find their variant take no lock. The first variant is never dropped."""

    def __init__(self, source: Source, description: Description, targets: Targets, shelf: Shelf) -> None:
        self.source, self.description, self.targets = source, description, targets
        self.linked: tuple[Variant, ...] = ()
        self._shelf = shelf
        self._by_shapes: Bounded[tuple[Request, object], tuple[_Choice, ...]] = Bounded(SHAPES_KEPT)
        self._warned: set[str] = set()
        self._foreseen: tuple[Placement, ...] | None = None
        self._after_fork()
        host.reset_after_fork(self)

    def prepare(self) -> Shelved | None:
        """The plan for likely inputs, unlinked; `None` if it must wait for real ones."""
        examples = guessed_examples(self.description)
        if examples is None:
            return None
        family = family_of(default_request(self.description), examples)
        shapes = [example.shape for example in examples]
        if self._shelf.is_deferred(family):
            return None
        if found := self._shelf.find(family, lambda build, _: build.admitted_sizes(shapes) is not None):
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

    def link(self, shelved: Shelved) -> Variant:
        progress.report("linking")
        variant = Variant(shelved, self.targets)
        if len(self.linked) >= _MOST_VARIANTS:
            self.linked = (self.linked[0], *self.linked[2:])
            self._by_shapes.clear()
        self.linked += (variant,)
        for message in set(variant.plan.warnings) - self._warned:
            self._warned.add(message)
            host.warn(f"{self.source.files.label}: {message}")
        return variant

    def run(self, feed: Feed, workspace: Workspace, supervisor: Supervisor | None) -> Results:
        key = feed.request, feed.shapes
        known = self._by_shapes.get(key, ())
        for variant, layout in known:
            if (outputs := variant.run(layout, feed.arrays, workspace, supervisor)) is not None:
                if variant is not known[0][0]:  # A failed guard costs a stage, and runs resemble the last.
                    self._by_shapes.put(key, tuple(sorted(known, key=lambda pair: pair[0] is not variant)))
                return outputs, variant.build.structure, variant
        try:
            return self._run_new(feed, known, workspace, supervisor)
        except ModelError as error:
            raise _refusal(feed, error) from error

    def close(self) -> None:
        for variant in self.linked:
            variant.close()
        self.linked = ()
        self._by_shapes.clear()
        self.source.close()

    def _run_new(
        self, feed: Feed, failed: Sequence[_Choice], workspace: Workspace, supervisor: Supervisor | None
    ) -> Results:
        """For shapes not seen lately, or data that left the paths of all variants chosen for them."""
        tried = [variant for variant, _ in failed]
        while True:
            variant, sizes, is_new = self._untried(feed, tried) or self._obtain(feed, tried)
            if sizes is not None:
                layout = variant.layout(0, sizes)
                if (outputs := variant.run(layout, feed.arrays, workspace, supervisor)) is not None:
                    others = [choice for choice in failed if choice[0] in self.linked]
                    self._by_shapes.put((feed.request, feed.shapes), ((variant, layout), *others))
                    return outputs, variant.build.structure, variant
            if is_new:
                # Chance, or a rounding unlike the reference's, took this run off the path built for it.
                examples = _on_host(real_examples(self.description, feed.request, feed.arrays))
                return *building.evaluate(self.source.model(), feed.request, examples), None
            tried.append(variant)

    def _untried(self, feed: Feed, tried: Sequence[Variant]) -> _Candidate | None:
        for variant in self.linked:
            if variant not in tried and (sizes := _sizes_if_served(variant.build, feed)) is not None:
                return _Candidate(variant, sizes, is_new=False)
        return None

    def _obtain(self, feed: Feed, tried: Sequence[Variant]) -> _Candidate:
        """From the cache, or else newly built."""
        with self._building:
            if linked_meanwhile := self._untried(feed, tried):
                return linked_meanwhile
            examples = real_examples(self.description, feed.request, feed.arrays)
            seen = {variant.identity for variant in (*self.linked, *tried)}
            found = self._shelf.find(
                family_of(feed.request, examples),
                lambda build, identity: identity not in seen and _sizes_if_served(build, feed) is not None,
            )
            variant = self.link(found or self._build(feed.request, _on_host(examples)))
            return _Candidate(variant, variant.build.admitted_sizes(feed.shapes), is_new=not found)

    def _build(self, request: Request, examples: Sequence[Example]) -> Shelved:
        kept = self._shelf.keep(building.build(self.source.model(), request, examples, self.targets))
        if self.source.is_large:
            self.source.forget_model()
            host.give_back_memory()
        return kept

    def _after_fork(self) -> None:
        self._building = threading.RLock()


def _sizes_if_served(build: Build, feed: Feed) -> dict[str, int] | None:
    sizes = build.admitted_sizes(feed.shapes) if build.family.request == feed.request else None
    return sizes if sizes is not None and build.has_pinned_content(feed.arrays) else None


def _refusal(feed: Feed, error: ModelError) -> InputError:
    """The importer's complaint, with the inputs' sizes in place of their symbols."""
    given = ", ".join(f"{array.dtype.name}{list(array.shape)}" for array in feed.arrays)
    problem = str(error)
    for index, shape in enumerate(feed.shapes):
        for axis, size in reversed(list(enumerate(shape))):  # The symbol of axis 10 begins like that of 1.
            problem = problem.replace(input_symbol(index, axis), str(size))
    return InputError(f"the model cannot take these inputs ({given}): {problem}")


def _on_host(examples: Sequence[Example]) -> list[Example]:
    return [replace(example, content=np.asarray(example.content)) for example in examples]
