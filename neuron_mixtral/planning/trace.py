"""Reads a trace of requests' lengths, from JSON Lines or CSV."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from neuron_mixtral.core import validation
from neuron_mixtral.errors import NeuronMixtralError, SettingsError
from neuron_mixtral.planning.traffic import Lengths, Traffic
from neuron_mixtral.text.lines import numbered_lines

Lines = list[tuple[int, str]]
_REQUIRED = Lengths._fields[:2]
_HEADING = re.compile(r"(?=.*prompt[ _]tokens)(?=.*new[ _]tokens)^", re.I)
_NO_HEADING = "it must be a JSON object, or a heading with prompt_tokens and new_tokens, once each"
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.I)
_GROUPED = re.compile(r"[1-9]\d{0,2}([,\s]\d{3})+")
_DECIMAL = re.compile(r"\d+(\.\d{1,2})?|\d(\.\d+)?[eE]\+?\d+")


def read_trace(path: Path, max_length: int) -> Traffic:
    """Other fields and columns are passed over, so a request log can be used as it is."""
    try:
        lines = numbered_lines(path.expanduser().read_bytes(), str(path), False)
    except OSError as fault:
        raise SettingsError(f"cannot read the trace {path}: {fault.strerror}") from None
    is_json = any(line.lstrip().startswith("{") or line.startswith("[{") for _, line in lines[:2])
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
            yield number, f"it is not one JSON object: {getattr(fault, 'msg', fault)}"


def _csv_records(lines: Lines) -> Iterator[tuple[int, Any]]:
    """A title, or a spreadsheet's note of its separator, may come before the heading."""
    start = next((at for at, (_, line) in enumerate(lines) if _HEADING.search(line)), 0)
    if not (lines := lines[start:]):
        return
    rows = csv.reader(
        (line for _, line in lines),
        delimiter=max(",;\t|", key=lines[0][1].count),
        skipinitialspace=True,
    )
    try:
        names = [name.strip().lower().replace(" ", "_") for name in next(rows)]
        if any(names.count(name) != 1 for name in _REQUIRED):
            yield lines[0][0], _NO_HEADING
        for row in rows:
            number, cells = lines[rows.line_num - 1][0], [cell.strip() or None for cell in row]
            if any(cells[len(names) :]):
                yield number, f"it has {len(cells)} cells, and the heading {len(names)}"
            elif any(cells) and _TOTAL.fullmatch(cells[0] or ""):
                yield number, "it is a total, and not a request; delete it"
            elif any(cells):
                yield number, dict(zip(names, cells, strict=False))
    except csv.Error as fault:
        yield lines[rows.line_num - 1][0], f"it is not CSV: {fault}"


def _count(value: Any) -> Any:
    """A whole number as a spreadsheet or a data frame writes it. "1.000" could be 1 or 1000."""
    if isinstance(value, str) and _GROUPED.fullmatch(value):
        value = re.sub(r"\D", "", value)
    if isinstance(value, str) and _DECIMAL.fullmatch(value):
        value = float(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _lengths(record: Any, max_length: int) -> Lengths:
    """`record` is a line's fields, or a text that says why it has none."""
    if not isinstance(record, dict):
        raise SettingsError(record if isinstance(record, str) else "it is not one JSON object")
    record = {name: _count(record.get(name)) for name in Lengths._fields}
    if missing := [name for name in _REQUIRED if record[name] is None]:
        raise SettingsError(f"it has no {missing[0]}")
    prompt, new = (validation.integer(SettingsError, name, record[name], 1) for name in _REQUIRED)
    shared = record["shared_tokens"] or 0
    if prompt + new > max_length:
        raise SettingsError(
            f"its {prompt} prompt and {new} new tokens are more than max_length {max_length}; "
            "raise --max-length"
        )
    return Lengths(
        prompt, new, validation.integer(SettingsError, "shared_tokens", shared, 0, prompt)
    )
