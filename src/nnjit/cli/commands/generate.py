"""`nnjit generate`"""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnjit import InputError, UnsupportedError
from nnjit.cli.loading import Precision, names_in
from nnjit.cli.output import complain, printable

if TYPE_CHECKING:
    from nnjit.generation import Generator


def generate(
    folder: Annotated[str, typer.Argument(help="An exported language model, or hf://owner/repo.")],
    prompt: Annotated[
        str | None, typer.Argument(help="Without one, each line of input is a turn of a chat.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
    system: Annotated[str | None, typer.Option(help="The chat's system message.")] = None,
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", min=1)] = 512,
    temperature: Annotated[float, typer.Option(min=0, help="0 picks the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, typer.Option(min=1, help="Draw from this many tokens.")] = None,
    top_p: Annotated[float, typer.Option(help="Draw from the tokens that together are this likely.")] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0)] = None,
    max_length: Annotated[int | None, typer.Option(min=1, help="Default: the model's own.")] = None,
    file: Annotated[str | None, typer.Option(help="Which of several models in the folder to use.")] = None,
    threads: Annotated[int | None, typer.Option("--threads", "-t", min=1)] = None,
    backends: Annotated[str | None, typer.Option("--backends", "-b", metavar="NAME,...")] = None,
    precision: Annotated[Precision | None, typer.Option(help="Allow this type inside the network.")] = None,
    half_cache: Annotated[
        bool, typer.Option("--float16-cache", help="Halve the cache of keys and values.")
    ] = False,
) -> None:
    """Stream a language model's answer, and report its tokens a second."""
    from nnjit.generation import Generator

    loading: dict[str, Any] = {
        "backends": names_in(backends) or None,
        "precision": precision and precision.value,
    }
    loading["cache_dtype"] = "float16" if half_cache else None
    sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    messages = [{"role": "system", "content": system}] if system else []
    with Generator(folder, threads, max_length, file=file, **loading) as generator:

        def answer(text: str) -> None:
            question = {"role": "user", "content": text}
            try:
                pieces = generator.generate(
                    text if raw else [*messages, question], max_new_tokens=max_new_tokens, **sampling
                )
            except UnsupportedError:
                if messages or prompt is None:
                    raise
                pieces = generator.generate(
                    text, max_new_tokens=max_new_tokens, **sampling
                )  # It is no chat model.
            messages.extend([question, {"role": "assistant", "content": _stream(generator, pieces)}])

        if prompt is not None:
            answer(prompt)
            raise typer.Exit(130 * (generator.statistics.ending is None))
        for line in _lines():
            try:
                answer(line)
            except InputError as error:
                complain("error", str(error))


def _stream(generator: "Generator", pieces: Iterator[str]) -> str:
    """Print the pieces as they come, until they end or Ctrl-C, and return the text."""
    text = ""
    try:
        for piece in pieces:
            text += piece
            print("".join(x if x in "\n\t" else printable(x) for x in piece), end="", flush=True)
    except KeyboardInterrupt:
        pass
    print(flush=True)
    done = generator.statistics
    rates = [
        f"{count} {what} at {count / seconds:,.1f} a second"
        for what, count, seconds in [
            ("tokens of prompt", done.prompt_tokens - done.reused_tokens, done.prompt_seconds),
            ("new tokens", done.new_tokens, done.seconds),
        ]
        if count and seconds
    ]
    print(f"[{', '.join([*rates, 'ended by ' + (done.ending or 'Ctrl-C')])}]", file=sys.stderr)
    return text


def _lines() -> Iterator[str]:
    """Yield what the user types, until the end of input or Ctrl-C."""
    try:
        while True:
            if line := input("> " * sys.stdin.isatty()).strip():
                yield line
    except (EOFError, KeyboardInterrupt):
        return
