"""Text on its way to a terminal, which would obey the control characters in it."""

import io
import re
import sys

# All of them but tab, line feed, and a carriage return before a line feed.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def visible(text: str) -> str:
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def for_stdout(text: str) -> str:
    """A file or a pipe gets the text exactly."""
    return visible(text) if sys.stdout.isatty() else text


def tolerate_narrow_encodings() -> None:
    """Print an escape for a character that stdout's encoding lacks, as stderr does."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in (
        "strict",
        "surrogateescape",
    ):
        sys.stdout.reconfigure(errors="backslashreplace")
