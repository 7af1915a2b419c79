"""The graph's sampler and the host's, against transformers' filters."""

import torch

from neuron_mixtral.api import NeuronMixtral
from neuron_mixtral.core.sampling_params import SamplingParams
from neuron_mixtral.verify.outcome import Mismatch

DRAWS = 20
ALLOWED = 2  # a draw can fall on the border between two tokens
TEMPERATURE, TOP_K, TOP_P = 0.8, 40, 0.9


def check_samplers(
    model: NeuronMixtral, prompt: list[int], reference: torch.nn.Module | None
) -> None:
    """Rounding moves the borders, so below float32 there is no `reference`, and the graph's sampler
    is compared with the host's. The torch backend has only the host's."""
    has_graphs = model._session.backend != "torch"
    if reference is None and not has_graphs:
        return
    # Asking for alternatives moves sampling from the graph to the host, with the same draws.
    drawn = {"the host's sampler": _draw(model, prompt, top_logprobs=1)}
    if has_graphs:
        drawn["the graph's sampler"] = _draw(model, prompt, top_logprobs=0)
    if reference is not None:
        drawn = {"transformers": _expected(model, prompt, reference), **drawn}
    (judge, expected), *others = drawn.items()
    for name, tokens in others:
        differing = sum(a != b for a, b in zip(tokens, expected, strict=True))
        if differing > ALLOWED:
            raise Mismatch(f"{name} and {judge} differ in {differing} of {DRAWS} draws")


def _params(top_logprobs: int = 0) -> list[SamplingParams]:
    return [
        SamplingParams(
            max_new_tokens=1,
            temperature=TEMPERATURE,
            top_k=TOP_K,
            top_p=TOP_P,
            seed=seed,
            top_logprobs=top_logprobs,
        )
        for seed in range(DRAWS)
    ]


def _draw(model: NeuronMixtral, prompt: list[int], top_logprobs: int) -> list[int]:
    answers = model.generate([prompt] * DRAWS, params=_params(top_logprobs))
    return [done.token_ids[0] for done in answers]


@torch.no_grad()
def _expected(model: NeuronMixtral, prompt: list[int], reference: torch.nn.Module) -> list[int]:
    """The token on which each seed's random number falls, in transformers' distribution."""
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    ids = torch.tensor([prompt])
    scores = TemperatureLogitsWarper(TEMPERATURE)(ids, reference(ids).logits[:, -1])
    scores = TopPLogitsWarper(TOP_P)(ids, TopKLogitsWarper(TOP_K)(ids, scores))
    requests = model._session.requests([prompt] * DRAWS, _params(), {})
    uniforms = torch.tensor([request.sequence.draw(len(prompt)).uniform for request in requests])
    return torch.searchsorted(scores[0].softmax(-1).cumsum(-1), uniforms, right=True).tolist()
