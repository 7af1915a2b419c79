"""Conditions that end `sample` early. transformers' own criteria work too."""

import time
from typing import Any

import torch
from torch import Tensor


class StoppingCriteria:
    """Subclass this. It is called after each new token, with the ids so far and the scores."""

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> bool:
        raise NotImplementedError(f"{type(self).__name__} must define __call__")


class MaxTimeCriteria(StoppingCriteria):
    def __init__(self, max_time: float, initial_timestamp: float | None = None) -> None:
        self.max_time = max_time
        self.initial_timestamp = time.time() if initial_timestamp is None else initial_timestamp

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> bool:
        return time.time() > self.initial_timestamp + self.max_time


class StoppingCriteriaList(list):
    """Stops when any member does. One that judges each row must stop them all."""

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> bool:
        return any(torch.as_tensor(stops(input_ids, scores, **kwargs)).all() for stops in self)
