"""Lines of text from bytes, however an editor or a shell saved them."""

import codecs
import os
from collections.abc import Iterator
from typing import IO

from neuron_mixtral.errors import RequestError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_SAMPLE_BYTES = 2**16


def decode(data: bytes, origin: str, strict: bool = True) -> str:
    """The text with no byte-order mark, and with a line feed at each line's end.

    Unless `strict`, a bad byte in UTF-8 spoils only its own line, where it is a lone surrogate.
    """
    encoding = _encoding(data)
    try:
        text = data.decode(encoding, "strict" if strict else "surrogateescape")
    except UnicodeDecodeError as fault:
        line = _unify_ends(data[: fault.start].decode(encoding, "replace")).count("\n") + 1
        raise RequestError(
            f"{origin} is not valid {encoding.upper()} on line {line}; save it as UTF-8"
        ) from None
    if strict and "\0" in text:
        raise RequestError(f"{origin} is not text: it has NUL bytes")
    return _unify_ends(text.lstrip("\ufeff").removesuffix("\x1a"))


def numbered_lines(
    data: bytes, origin: str, strict: bool = True, most: int | None = None
) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers from 1. `most` counts blank ones too."""
    text = decode(data, origin, strict).removesuffix("\n")
    if most is not None and text.count("\n") >= most:
        raise RequestError(f"{origin} has more than {most} lines")
    # Not str.splitlines, which also splits at characters that a prompt may contain.
    unmarked = (line.removeprefix("\ufeff") for line in text.split("\n"))  # from joined files
    return [(number, line) for number, line in enumerate(unmarked, 1) if line.strip()]


def streamed_lines(file: IO[bytes], origin: str) -> Iterator[tuple[int, str]]:
    """As `numbered_lines` when not strict, from the start of a file of any size."""
    encoding = _encoding(os.pread(file.fileno(), _SAMPLE_BYTES, 0))
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    with open(file.fileno(), encoding=encoding, errors=errors, closefd=False) as text:
        text.seek(0)
        try:
            for number, line in enumerate(text, 1):
                line = line.lstrip("\ufeff").removesuffix("\x1a").removesuffix("\n")
                if line.strip():
                    yield number, line
        except UnicodeDecodeError:
            raise RequestError(
                f"{origin} is not valid {encoding.upper()}; save it as UTF-8"
            ) from None


def _unify_ends(text: str) -> str:
    """A file that went through Windows' text mode twice has CR CR LF."""
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    if marked := next((name for mark, name in _MARKS if data.startswith(mark)), None):
        return marked
    if 0 not in data:
        return "utf-8"
    if b"\0\0" in (data[:2], data[2:4]):  # the upper half of a first character
        return "utf-32-be" if data[:2] == b"\0\0" else "utf-32-le"
    # UTF-16 with no mark. In the right byte order, its line ends read as line ends.
    sample = data[:_SAMPLE_BYTES]
    ends = {
        name: _unify_ends(sample.decode(name, "replace")).count("\n")
        for name in ("utf-16-le", "utf-16-be")
    }
    if sample[::2].count(0) > sample[1::2].count(0):
        ends = dict(reversed(ends.items()))  # for a tie: ASCII has its zero byte first
    wide = max(ends, key=ends.__getitem__)
    # In ASCII every other byte is zero. Chinese has few zeros, but is far from valid UTF-8.
    is_garbled = sample.decode("utf-8", "replace").count("\ufffd") * 8 > len(sample)
    return wide if data.count(0) * 4 > len(data) or (ends[wide] and is_garbled) else "utf-8"
