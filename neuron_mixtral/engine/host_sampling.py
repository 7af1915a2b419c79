"""Sampling from logits on the host: for eager backends, and for settings that the graph lacks.

With the same draw it picks the token that `model.sampling` picks, up to rounding.
"""

from collections import Counter

import numpy as np

from neuron_mixtral.batching.sequence import Sequence
from neuron_mixtral.core.step import Draw


class HostSampler:
    """Holds one sequence's token counts, so that a step's work does not grow with its length."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence, self._params = sequence, sequence.params
        self._counted = 0
        self._seen: np.ndarray | None = None  # [V] whether a token is in the prompt or the answer
        self._offsets: np.ndarray | None = None  # [V] bias, less presence and frequency penalties
        self._counts: Counter[int] = Counter()
        self._endings: np.ndarray | None = None  # the ids that min_new_tokens holds back

    def pick(self, logits: np.ndarray) -> tuple[int, float, dict[int, float] | None]:
        """The token, its log-probability, and the likeliest tokens if they were asked for.

        Log-probabilities are the model's own, before any penalty, filter or temperature.
        """
        peak = logits.max()
        if not np.isfinite(peak):
            return 0, float("nan"), None
        position = len(self._sequence.tokens)
        draw = self._sequence.draw(position)
        token = draw_token(self._adjusted(logits, position), draw, self._params.typical_p)
        if not (self._params.logprobs or self._params.top_logprobs):
            return token, 0.0, None
        logprobs = logits - peak - np.log(np.exp(logits - peak).sum())
        count = min(self._params.top_logprobs, len(logits))
        best = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
        top = {id_: float(logprobs[id_]) for id_ in sorted(best, key=lambda i: (-logprobs[i], i))}
        return token, float(logprobs[token]), top or None

    def _adjusted(self, logits: np.ndarray, position: int) -> np.ndarray:
        sequence, params = self._sequence, self._params
        if not sequence.wants_logits(position):
            return logits
        seen, offsets = self._history(len(logits))
        penalty = params.repetition_penalty
        if penalty != 1:
            logits = np.where(
                seen, np.where(logits > 0, logits / penalty, logits * penalty), logits
            )
        logits = logits + offsets
        if sequence.must_continue(position):
            if self._endings is None:
                self._endings = np.fromiter(sequence.endings, np.intp)
            logits[self._endings] = -np.inf
        return logits

    def _history(self, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
        sequence, params = self._sequence, self._params
        if self._seen is None or self._offsets is None:
            self._seen, self._offsets = np.zeros(vocab_size, bool), np.zeros(vocab_size, np.float32)
            self._seen[sequence.tokens[: sequence.num_prompt]] = True
            if bias := params.logit_bias:
                self._offsets[np.fromiter(bias, np.intp)] = np.fromiter(bias.values(), np.float32)
            self._counted = sequence.num_prompt
        for token in sequence.tokens[self._counted :]:
            self._seen[token] = True
            self._counts[token] += 1
            is_first = self._counts[token] == 1
            self._offsets[token] -= params.frequency_penalty + params.presence_penalty * is_first
        self._counted = len(sequence.tokens)
        return self._seen, self._offsets


def draw_token(logits: np.ndarray, draw: Draw, typical_p: float = 1.0) -> int:
    if draw.temperature == 0:
        return int(logits.argmax())
    x = logits - logits.max()
    mass = np.exp(x / np.float32(max(draw.temperature, 1e-6)))
    if 0 < draw.top_k < len(x):
        mass[x < np.partition(x, -draw.top_k)[-draw.top_k]] = 0
    if draw.top_p < 1:
        ranked = np.sort(mass[mass > 0])[::-1]
        running = np.cumsum(ranked, dtype=np.float64)
        mass[mass < ranked[np.searchsorted(running, draw.top_p * running[-1])]] = 0
    if draw.min_p:
        mass[mass < draw.min_p] = 0
    if typical_p < 1:
        mass[_atypical(mass, typical_p)] = 0
    running = np.cumsum(mass, dtype=np.float64)
    return int(np.searchsorted(running, draw.uniform * running[-1], side="right"))


def _atypical(mass: np.ndarray, typical_p: float) -> np.ndarray:
    """The ids to drop. Those whose surprise is nearest the entropy stay, up to `typical_p`."""
    ids = np.flatnonzero(mass)
    probability = mass[ids] / mass.sum(dtype=np.float64, keepdims=True)
    surprise = -np.log(probability)
    distance = np.abs(surprise - (probability * surprise).sum())
    order = np.argsort(distance)
    running = np.cumsum(probability[order])
    last = order[np.searchsorted(running, typical_p * running[-1])]
    return ids[distance > distance[last]]
