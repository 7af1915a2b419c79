"""The settings for `generate` that a checkpoint carries. Here each request brings its own."""

import logging
from collections.abc import Mapping
from typing import Any

from neuron_mixtral.core import validation
from neuron_mixtral.errors import CheckpointError

log = logging.getLogger(__name__)

# Each with the value that has no effect. Null and an empty list have none either.
# A request can ask for these, or for something close:
_REQUESTS_CAN_SET = {
    "do_sample": False,
    "repetition_penalty": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "stop_strings": None,
}
# These act only with do_sample:
_SAMPLING = {
    "temperature": 1,
    "top_k": 0,
    "top_p": 1,
    "min_p": 0,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}
# These change even a greedy answer, in ways that no request can:
_UNSUPPORTED = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "bad_words_ids": None,
    "force_words_ids": None,
    "constraints": None,
    "sequence_bias": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "token_healing": False,
    "watermarking_config": None,
}


def check(settings: Mapping[str, Any], origin: str) -> None:
    """Refuse what no request could ask for, and say which defaults are left to the request."""

    def in_effect(neutral: Mapping[str, Any]) -> str:
        keys = (key for key in neutral if settings.get(key) not in (None, [], neutral[key]))
        return ", ".join(f"{key} = {validation.brief(settings[key])}" for key in keys)

    if found := in_effect(_UNSUPPORTED):
        raise CheckpointError(f"{origin} has {found}, which is not supported; remove it from there")
    if found := in_effect(_REQUESTS_CAN_SET | (_SAMPLING if settings.get("do_sample") else {})):
        log.warning("%s has %s. Only a request's own settings are applied.", origin, found)
