"""Lines of text from bytes, however an editor or a shell saved them."""

import codecs
import re

from neuron_mixtral.errors import RequestError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def numbered_lines(data: bytes, origin: str, strict: bool = True) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers from 1.

    Unless `strict`, a bad byte in UTF-8 spoils only its own line, where it is a lone surrogate.
    """
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    if encoding == "utf-8" and data.count(0) * 4 > len(data):  # UTF-16 with no mark
        encoding = "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
    elif encoding == "utf-8" and strict and b"\0" in data:
        raise RequestError(f"{origin} is not text: it has NUL bytes")
    try:
        text = data.decode(encoding, "strict" if strict else "surrogateescape")
    except UnicodeDecodeError as fault:
        line = data.count(b"\n", 0, fault.start) + 1
        raise RequestError(
            f"{origin} is not valid {encoding.upper()} on line {line}; save it as UTF-8"
        ) from None
    # Not str.splitlines, which also splits at characters that a prompt may contain.
    lines = re.split(r"\r*\n|\r", text.removesuffix("\x1a"))
    unmarked = (line.removeprefix("\ufeff") for line in lines)  # joined files keep their marks
    return [(number, line) for number, line in enumerate(unmarked, 1) if line.strip()]
