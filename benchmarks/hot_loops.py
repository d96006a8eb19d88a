"""Reads the innermost loops of generated assembly."""

import re

_BLOCK = re.compile(r"^(\.LBB\w+):\n((?:\t.*\n)+)", re.MULTILINE)
_STACK = re.compile(r"\[(sp|x29)\b|\(%rsp\)")
_VECTOR_REGISTER = re.compile(r"%[xyz]mm|\s[qdv]\d")


def inner_loops(assembly):
    """The instructions of each loop that is one basic block. It reads the dialect of ELF targets."""
    for label, body in _BLOCK.findall(assembly):
        lines = [
            " ".join(line.split())
            for line in body.splitlines()
            if not line.startswith(("\t.", "\t#", "\t//"))
        ]
        if end := next((n for n, line in enumerate(lines, 1) if line.endswith(f" {label}")), 0):
            yield lines[:end]


def count(loop, pattern):
    return sum(bool(re.match(pattern, line)) for line in loop)


def hottest(assembly, pattern):
    """The loop with the most instructions that match."""
    return max(inner_loops(assembly), key=lambda loop: count(loop, pattern))


def spills(loop):
    """The instructions that move vectors to or from the stack."""
    return [line for line in loop if _STACK.search(line) and _VECTOR_REGISTER.search(line)]
