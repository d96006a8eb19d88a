"""Between text and tokens, by a model's own tokenizer and chat template."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, NoReturn

from nnjit.errors import InputError, ModelError, UnsupportedError, expect
from nnjit.generation.folder import Folder
from nnjit.lazy import cached_property, importing

_LONGEST_CHARACTER = 8
"""In tokens, after which bytes that are no UTF-8 are given up on."""

Messages = Sequence[Mapping[str, Any]]


class Text:
    def __init__(self, folder: Folder) -> None:
        try:
            with importing:
                import tokenizers
        except ImportError as error:
            raise UnsupportedError(
                "text needs the package tokenizers, or nnjit's extra 'generate'"
            ) from error
        if not (definition := folder.settings("tokenizer.json")):
            raise ModelError(f"{folder.label} has no tokenizer.json. Copy it from the original model.")
        try:
            whole = json.dumps(definition | {"truncation": None, "padding": None})
            tokenizer: Any = tokenizers.Tokenizer.from_str(whole)
            self._tokenizer = (
                tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
            )  # From 1.0 on.
        except Exception as error:  # It raises no narrower class.
            raise ModelError(f"the tokenizer.json of {folder.label} is no tokenizer: {error}") from error
        self._folder, self._settings = folder, folder.settings("tokenizer_config.json")
        self._special = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in self._settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }

    @property
    def end_tokens(self) -> set[int]:
        """Those with which the model ends its answer."""
        named, listed = self._special.get("eos_token"), self._folder.config.get("eos_token_id")
        found = listed if isinstance(listed, list) else [listed]
        own = self._tokenizer.encode(named, add_special_tokens=False).ids if named else []
        return {token for token in found if isinstance(token, int)} | ({*own} if len(own) == 1 else set())

    def token(self, given: int | str) -> int:
        """Return the number of a token that is given by its text or its number."""
        found = (
            self._tokenizer.encode(given, add_special_tokens=False).ids if isinstance(given, str) else [given]
        )
        is_one = len(found) == 1 and isinstance(found[0], Integral)
        expect(is_one, "a stop token", "the number or the text of one token", given)
        return int(found[0])

    def encode(self, prompt: str | Messages) -> list[int]:
        """Return the tokens of a text, or of a chat up to where the assistant answers."""
        if isinstance(prompt, str):
            return list(self._tokenizer.encode(prompt).ids)
        is_chat = isinstance(prompt, Sequence) and all(isinstance(x, Mapping) and "role" in x for x in prompt)
        expect(is_chat, "the prompt", "text, or messages that each have a role and a content", prompt)
        return list(self._tokenizer.encode(self._render(prompt), add_special_tokens=False).ids)

    def decoder(self, prompt: Sequence[int]) -> Callable[[int], str]:
        """Return a function that takes each token after `prompt`, and gives the whole characters so far.

        A token's text depends on the one before it, as its leading space does.
        """
        context, waiting = [*prompt[-1:]], list[int]()

        def decode(token: int) -> str:
            waiting.append(token)
            before, after = (
                self._tokenizer.decode(x, skip_special_tokens=True) for x in (context, context + waiting)
            )
            if after.endswith("\ufffd") and len(waiting) < _LONGEST_CHARACTER:
                return ""
            context[:], waiting[:] = waiting, []
            return str(after[len(before) :])

        return decode

    @cached_property
    def chat_template(self) -> str | None:
        if path := self._folder.find("chat_template.jinja"):
            return path.read_text(encoding="utf-8")
        template = self._settings.get("chat_template")
        if isinstance(template, list):
            return next((x["template"] for x in template if x["name"] == "default"), None)
        return template

    def _render(self, messages: Messages) -> str:
        """Apply the template in a sandbox, since it is code that came with the model."""
        if not self.chat_template:
            raise UnsupportedError(f"{self._folder.label} has no chat template: give the prompt as text")
        try:
            with importing:
                from jinja2.sandbox import ImmutableSandboxedEnvironment
        except ImportError as error:
            raise UnsupportedError("a chat needs the package jinja2, or nnjit's extra 'generate'") from error
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
        sandbox.filters["tojson"] = lambda item, **options: json.dumps(
            item, **{"ensure_ascii": False} | options
        )
        try:
            template = sandbox.from_string(self.chat_template)
            return template.render(messages=messages, add_generation_prompt=True, **self._special)
        except Exception as error:
            raise InputError(f"the chat template of {self._folder.label} failed: {error}") from error


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)
