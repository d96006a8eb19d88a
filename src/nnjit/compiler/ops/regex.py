"""Regular expressions in RE2's syntax, which models use, translated for Python's `re`."""

from __future__ import annotations

import functools
import re
import sys
import unicodedata
from collections.abc import Iterator

from nnjit.errors import ModelError, UnsupportedError, require

_ESCAPE = r"\\(?:[pPx]\{[^}]*\}|[pP].|x..|[0-7]{1,3}|.)"
_MEMBER = re.compile(rf"\[:\^?\w+:\]|{_ESCAPE}|.", re.DOTALL)
_TOKEN = re.compile(
    rf"""\\Q(?P<quoted>.*?)(?:\\E|\Z)
    | \(\?(?P<on>[imsU]*)(?:-(?P<off>[imsU]+))?(?P<scope>[:)])
    | (?P<open>\((?:\?P?<\w+>)?)
    | (?P<repeat>(?:[*+?]|\{{\d+(?:,\d*)?\}})\??)
    | \[(?P<negated>\^?)(?P<set>\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*)\]
    | {_ESCAPE} | .""",
    re.VERBOSE | re.DOTALL,
)
_ASSERTIONS = {r"\A": r"\A", r"\z": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?a:(?!\b))"}
_NAMED = {  # Pairs of first and last characters.
    "d": "09", "s": "\t\n\f\r  ", "w": "09AZ__az", "alnum": "09AZaz", "alpha": "AZaz", "ascii": "\0\x7f",
    "blank": "\t\t  ", "cntrl": "\0\x1f\x7f\x7f", "digit": "09", "graph": "!~", "lower": "az", "print": " ~",
    "punct": "!/:@[`{~", "space": "\t\r  ", "upper": "AZ", "word": "09AZ__az", "xdigit": "09AFaf",
}  # fmt: skip


class Regex:
    """A compiled pattern. A search takes the leftmost longest match, not the first that `re` tries."""

    def __init__(self, pattern: str) -> None:
        parts, atoms = _translate(pattern)
        source = "".join(parts)
        try:
            self._whole = re.compile(source)
            self._before_last = re.compile(f"(?:{source})(?s:.)")
            self._usable = re.compile(f"(?:{'|'.join(atoms)})*")
        except (re.error, OverflowError) as error:
            raise ModelError(
                f"{pattern!r} is not a regular expression: {getattr(error, 'msg', error)}"
            ) from None
        self._is_one_run = parts in (atoms[:1], [*atoms[:1], "+"])

    def matches(self, text: str) -> bool:
        return bool(self._whole.fullmatch(text))

    def find_all(self, text: str, shortest: int) -> list[str]:
        if self._is_one_run:
            return [token for token in self._whole.findall(text) if len(token) >= shortest]
        return [text[start:end] for start, end in self._spans(text, shortest)]

    def split(self, text: str) -> list[str]:
        """What lies between the matches. An empty match takes a character with it."""
        bounds = [
            0,
            *(at for start, end in self._spans(text, 0) for at in (start, max(end, start + 1))),
            len(text),
        ]
        return [text[start:end] for start, end in zip(bounds[::2], bounds[1::2], strict=True)]

    def _spans(self, text: str, shortest: int) -> Iterator[tuple[int, int]]:
        position = 0
        while position <= len(text) and (match := self._whole.search(text, position)):
            start, end = match.span()
            run = self._usable.match(text, end)
            longer = range(run.end() if run else end, end, -1)
            end = next((stop for stop in longer if self._covers(text, start, stop)), end)
            if end - start >= shortest:
                yield start, end
            position = end if end - start >= max(shortest, 1) else start + 1

    def _covers(self, text: str, start: int, stop: int) -> bool:
        """Whether a match spans just that part. The character after it stays in sight, for `\\b` and `$`."""
        return bool(
            (self._whole if stop == len(text) else self._before_last).fullmatch(text, start, stop + 1)
        )


@functools.lru_cache(maxsize=256)
def compiled(pattern: str) -> Regex:
    return Regex(pattern)


def _translate(pattern: str) -> tuple[list[str], list[str]]:
    """The pieces of the pattern for `re`, and those among them that each take one character."""
    parts: list[str] = []
    atoms: list[str] = []
    scopes: list[set[str]] = [set()]

    def add(atom: str) -> None:
        atoms.append(f"(?i:{atom})" if "i" in scopes[-1] else atom)
        parts.append(atoms[-1])

    for match in _TOKEN.finditer(pattern):
        token, flags = match[0], scopes[-1]
        if match["quoted"] is not None:
            for character in match["quoted"]:
                add(re.escape(character))
        elif match["scope"] == ")":
            scopes[-1] = (flags | set(match["on"])) - set(match["off"] or "")
        elif match["scope"] or match["open"]:
            scopes.append((flags | set(match["on"] or "")) - set(match["off"] or ""))
            parts.append("(?:")
        elif token == ")":
            require(len(scopes) > 1, f"{pattern!r} is not a regular expression: a parenthesis is not opened")
            scopes.pop()
            parts.append(token)
        elif match["repeat"] or token == "|":
            parts.append(token)
        elif token in ("^", "$"):
            parts.append(f"(?m:{token})" if "m" in flags else r"(?:\A)" if token == "^" else r"(?:\Z)")
        elif token in _ASSERTIONS:
            parts.append(_ASSERTIONS[token])
        elif token == ".":
            add("(?s:.)" if "s" in flags else ".")
        elif match["set"] is not None:
            add(f"[{match['negated']}{_members(match['set'])}]")
        else:
            require(token not in ("[", "\\"), f"{pattern!r} is not a regular expression: it ends too soon")
            add(f"[{_members(token)}]")
    return parts, atoms


def _members(text: str) -> str:
    """The inside of a character class."""
    members = []
    for item in _MEMBER.findall(text):
        if item.startswith("[:"):
            name = item.strip("[:^]")
            require(len(name) > 1 and name in _NAMED, f"a pattern has the unknown class {item}")
            members.append(_ranges(_NAMED[name], "^" in item))
        elif item.lower() in (r"\d", r"\s", r"\w"):
            members.append(_ranges(_NAMED[item[1].lower()], item[1].isupper()))
        elif item.lower().startswith(r"\p"):
            members.append(_ranges(_category(item[2:].strip("{^}")), (item[1] == "P") != ("^" in item)))
        elif item.startswith(r"\x{"):
            members.append(re.escape(chr(int(item[3:-1], 16))))
        else:
            require(not re.fullmatch(r"\\[1-9]", item), "a pattern cannot refer back to a group")
            members.append(item if item == "-" or item.startswith("\\") else re.escape(item))
    return "".join(members).replace("--", r"-\-")


def _ranges(pairs: str, is_negated: bool) -> str:
    """The characters of sorted ranges, or all the others, for a character class."""
    edges = [ord(character) + index % 2 for index, character in enumerate(pairs)]
    edges = [0, *edges, sys.maxunicode + 1] if is_negated else edges
    spans = zip(edges[::2], edges[1::2], strict=True)
    return "".join(rf"\U{start:08x}-\U{stop - 1:08x}" for start, stop in spans if start < stop)


def _category(name: str) -> str:
    """The first and last character of each run in a general category of Unicode."""
    if name == "Any":
        return f"\0{chr(sys.maxunicode)}"
    runs = (
        re.finditer(f"(?:(?!Cn){name.ljust(2, '.')})+", _categories())
        if re.fullmatch("[A-Z][a-z]?", name)
        else ()
    )
    if not (pairs := "".join(chr(run.start() // 2) + chr(run.end() // 2 - 1) for run in runs)):
        raise UnsupportedError(
            f"the class \\p{{{name}}} in a pattern is not implemented: only categories are"
        )
    return pairs


@functools.cache
def _categories() -> str:
    """The two letters of each code point's category, in order."""
    return "".join(map(unicodedata.category, map(chr, range(sys.maxunicode + 1))))
