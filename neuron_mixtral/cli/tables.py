"""Plain tables on stdout."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from neuron_mixtral.core.terminal import visible


def print_table(title: str, headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left")
    for row in rows:
        table.add_row(*(visible(str(cell)) for cell in row))
    print(visible(title))
    # Wide enough never to cut a cell, and with markup off so that paths stay text.
    Console(width=200, markup=False, highlight=False).print(table)
