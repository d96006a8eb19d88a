"""A language model with its cache of keys and values."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, Self

import numpy as np

from nnjit.errors import InputError, StateError, expect
from nnjit.generation.decoder import decoder_for, request_for
from nnjit.generation.folder import Folder
from nnjit.generation.roles import Roles
from nnjit.generation.sampling import Sampler
from nnjit.generation.text import Messages, Text
from nnjit.lazy import cached_property
from nnjit.runtime.backends import Targets
from nnjit.runtime.runtime import load_with
from nnjit.runtime.source import LoadOptions, is_count
from nnjit.types import Array, Description, Precision, Request


@dataclass
class Statistics:
    """What one call of `generate` has done so far."""

    prompt_tokens: int = 0
    reused_tokens: int = 0
    """Those of the prompt that were in the cache already."""
    prompt_seconds: float = 0.0
    new_tokens: int = 0
    seconds: float = 0.0
    """The time for the new tokens, without the caller's."""
    ending: Literal["stop token", "max_new_tokens", "max_length"] | None = None


class Generator:
    """One sequence of tokens, and the model that continues it. It serves one thread at a time."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        threads: int | None = None,
        max_length: int | None = None,
        *,
        file: str | None = None,
        backends: Sequence[str] | None = None,
        precision: Precision | None = None,
        cache_dtype: Literal["float16"] | None = None,
    ) -> None:
        """`file` picks one of several models in the folder. `max_length` is the model's own by default."""
        expect(cache_dtype in (None, "float16"), "cache_dtype", "'float16' or None", cache_dtype)
        expect(max_length is None or is_count(max_length), "max_length", "at least 1, or None", max_length)
        self._folder = Folder(folder)
        longest = self._folder.context_length or sys.maxsize
        expect((max_length or 0) <= longest, "max_length", f"at most the model's {longest}", max_length)
        self.max_length = max_length or longest
        self.statistics = Statistics()

        def first_request(description: Description, targets: Targets) -> Request:
            roles = Roles(description, self._folder.config, self._folder.label)
            return request_for(roles, targets, carries_float16=bool(cache_dtype))

        options = LoadOptions.of(backends, threads, precision)._replace(first_request=first_request)
        self._network = load_with(self._folder.model(file), options)
        runner = self._network._runner
        roles = Roles(runner.description, self._folder.config, self._folder.label)
        self._decoder = decoder_for(runner, roles, first_request(runner.description, runner.variants.targets))
        declared = roles.logits.shape and roles.logits.shape[-1]
        self._vocabulary = declared or self._folder.config.get("vocab_size") or sys.maxsize
        self._tokens: list[int] = []
        self._changes, self._turn = 0, threading.Lock()

    @property
    def tokens(self) -> tuple[int, ...]:
        """Those in the cache."""
        return tuple(self._tokens)

    def step(self, token_ids: Iterable[int] | Array) -> Array:
        """Append tokens, and return the float32 logits of the next one. After an error, none is kept."""
        tokens = self._checked(token_ids, len(self._tokens))
        with self._turn:
            self._changes += 1
            logits = self._decoder.read(tokens, len(self._tokens))
            self._tokens += tokens.tolist()
        return logits

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        is_valid = (is_count(length) or length == 0) and length <= len(self._tokens)
        expect(is_valid, "length", f"from 0 to {len(self._tokens)}", length)
        with self._turn:
            self._changes += 1
            del self._tokens[int(length) :]

    def reset(self) -> None:
        """Forget all tokens."""
        self.rewind(0)

    def generate(
        self,
        prompt: str | Messages,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_tokens: Iterable[int | str] = (),
    ) -> Iterator[str]:
        """Yield the text that continues a prompt, or the assistant's answer to messages, piece by piece.

        The prompt replaces the sequence. As far as both agree, it is not computed again.
        """
        is_valid = max_new_tokens is None or max_new_tokens == 0 or is_count(max_new_tokens)
        expect(is_valid, "max_new_tokens", "0 or more, or None", max_new_tokens)
        sampler, tokens = (
            Sampler(temperature, top_k, top_p, seed),
            self._checked(self._text.encode(prompt), 0),
        )
        stop_tokens = [stop_tokens] if isinstance(stop_tokens, str | int) else stop_tokens
        ends = self._text.end_tokens | {*map(self._text.token, stop_tokens)}
        return self._continue(tokens.tolist(), sampler, ends, max_new_tokens)

    def close(self) -> None:
        self._network.close()
        self._decoder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _text(self) -> Text:
        return Text(self._folder)

    def _continue(
        self, prompt: list[int], sampler: Sampler, ends: set[int], most: int | None
    ) -> Iterator[str]:
        # The last token is always computed, for its logits.
        pairs = zip(self._tokens, prompt[:-1], strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        self.statistics = statistics = Statistics(len(prompt), shared)
        self.rewind(shared)
        start, decode = time.perf_counter(), self._text.decoder(prompt)
        logits = self.step(prompt[shared:])
        statistics.prompt_seconds, start = time.perf_counter() - start, time.perf_counter()
        while statistics.new_tokens != most and len(self._tokens) < self.max_length:
            if (token := sampler.pick(logits)) in ends:
                statistics.ending = "stop token"
                return
            statistics.new_tokens += 1
            piece, changes = decode(token), self._changes
            statistics.seconds += time.perf_counter() - start
            if piece:
                yield piece
            if changes != self._changes:
                raise StateError("the generator has been used for something else since this text began")
            start, logits = time.perf_counter(), self.step([token])
        statistics.seconds += time.perf_counter() - start
        statistics.ending = "max_new_tokens" if statistics.new_tokens == most else "max_length"

    def _checked(self, token_ids: Iterable[int] | Array, before: int) -> Array:
        tokens = np.asarray([*token_ids] if isinstance(token_ids, Iterator) else token_ids)
        tokens = tokens[0] if tokens.ndim == 2 and len(tokens) == 1 else np.atleast_1d(tokens)
        if not tokens.size or tokens.ndim > 1 or tokens.dtype.kind not in "iu":
            raise InputError(
                f"there must be a list of one or more tokens, got {tokens.dtype}{list(tokens.shape)}"
            )
        if (outside := tokens[(tokens < 0) | (tokens >= self._vocabulary)]).size:
            raise InputError(f"token {outside[0]} is outside the vocabulary of {self._vocabulary} tokens")
        if before + len(tokens) > self.max_length:
            raise InputError(
                f"that would make {before + len(tokens)} tokens, and max_length is {self.max_length}"
            )
        return tokens
