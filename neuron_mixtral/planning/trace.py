"""Reads a trace of requests' lengths, from JSON Lines or CSV."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from neuron_mixtral.core import validation
from neuron_mixtral.errors import NeuronMixtralError, SettingsError
from neuron_mixtral.planning.traffic import Lengths, Traffic
from neuron_mixtral.text.lines import numbered_lines

Lines = list[tuple[int, str]]
_REQUIRED = Lengths._fields[:2]


def read_trace(path: Path, max_length: int) -> Traffic:
    """Other fields and columns are passed over, so a request log can be used as it is."""
    try:
        lines = numbered_lines(path.expanduser().read_bytes(), str(path), False)
    except OSError as fault:
        raise SettingsError(f"cannot read the trace {path}: {fault.strerror}") from None
    is_json = bool(lines) and lines[0][1].lstrip().startswith(("{", "["))
    requests = []
    for number, record in _json_records(lines) if is_json else _csv_records(lines):
        try:
            requests.append(_lengths(record, max_length))
        except NeuronMixtralError as fault:
            raise SettingsError(f"{path}, line {number}: {fault}") from None
    if not requests:
        raise SettingsError(f"the trace {path} has no requests")
    return Traffic(requests)


def _json_records(lines: Lines) -> Iterator[tuple[int, Any]]:
    for number, line in lines:
        try:
            yield number, json.loads(line)
        except (ValueError, RecursionError) as fault:
            yield number, f"it is not JSON: {fault}"


def _csv_records(lines: Lines) -> Iterator[tuple[int, Any]]:
    if lines and lines[0][1].lower().startswith("sep="):  # a spreadsheet's note of its separator
        lines = lines[1:]
    if not lines:
        return
    rows = csv.reader(
        (line for _, line in lines),
        delimiter=max(",;\t|", key=lines[0][1].count),
        skipinitialspace=True,
    )
    try:
        names = [name.strip().lower().replace(" ", "_") for name in next(rows)]
        if any(names.count(name) != 1 for name in _REQUIRED):
            yield lines[0][0], "the heading must name prompt_tokens and new_tokens, once each"
        for cells in rows:
            number = lines[rows.line_num - 1][0]
            if any(cell.strip() for cell in cells[len(names) :]):
                yield number, f"it has {len(cells)} cells, and the heading {len(names)}"
            elif any(cell.strip() for cell in cells):
                yield number, dict(zip(names, map(_number, cells), strict=False))
    except csv.Error as fault:
        yield lines[rows.line_num - 1][0], f"it is not CSV: {fault}"


def _number(cell: str) -> Any:
    """Digits, which a data frame may follow with ".0". But "1.000" could be a thousand."""
    digits = cell.strip().removesuffix(".0").removesuffix(".00")
    return int(digits) if digits.isdecimal() and len(digits) < 20 else cell.strip() or None


def _lengths(record: Any, max_length: int) -> Lengths:
    """`record` is a line's fields, or a text that says why it has none."""
    if not isinstance(record, dict):
        raise SettingsError(record if isinstance(record, str) else "it must be a JSON object")
    if missing := [name for name in _REQUIRED if record.get(name) is None]:
        raise SettingsError(f"it has no {missing[0]}")
    prompt, new = (validation.integer(SettingsError, name, record[name], 1) for name in _REQUIRED)
    shared = record.get("shared_tokens") or 0
    if prompt + new > max_length:
        raise SettingsError(
            f"its {prompt} prompt and {new} new tokens are more than max_length {max_length}; "
            "raise --max-length"
        )
    return Lengths(
        prompt, new, validation.integer(SettingsError, "shared_tokens", shared, 0, prompt)
    )
