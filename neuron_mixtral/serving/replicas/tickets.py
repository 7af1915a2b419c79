"""Requests as the server holds them while a replica runs them."""

import itertools
from dataclasses import dataclass
from typing import Any

from neuron_mixtral.engine.prompts import Prompts
from neuron_mixtral.engine.request import Request
from neuron_mixtral.serving.replicas.messages import Order
from neuron_mixtral.serving.replicas.routing import page_names

_numbers = itertools.count()


class Ticket(Request):
    """Has what a reply needs of a request. The replica makes the real one from its `order`."""

    def __init__(self, checked: Request, order: Order, page_size: int) -> None:
        super().__init__(checked.sequence, None)
        self.number, self.order = next(_numbers), order
        self.page_names = page_names(self.prompt, self.sequence.params, page_size)
        self.moves = 0  # from a replica that failed


@dataclass(frozen=True)
class Tickets(Prompts):
    """Checks a request as a replica will, so that a bad one is refused before its reply begins."""

    page_size: int = 1

    def request(self, *arguments: Any, **keywords: Any) -> Ticket:
        checked = super().request(*arguments, **keywords)
        is_slow = bool(checked.constraint or checked.sequence.adapter)
        order = Order(arguments, keywords, checked.sequence.seed, is_slow)
        return Ticket(checked, order, self.page_size)
