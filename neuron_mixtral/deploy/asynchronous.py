"""Asynchronous inference: SageMaker queues requests, and writes their answers to S3."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from neuron_mixtral.deploy.names import check_uri
from neuron_mixtral.errors import SettingsError
from neuron_mixtral.serving.environment import OWN_PREFIX

log = logging.getLogger(__name__)

DEADLINE_VARIABLE = f"{OWN_PREFIX}DEADLINE"
_LONGEST_CALL = 3600
_MAX_CONCURRENCY = 1000


@dataclass(frozen=True)
class Asynchronous:
    async_output: Annotated[
        str | None,
        Option(metavar="S3_URI", help="Queue requests, and write their answers here."),
    ] = None
    async_concurrency: Annotated[
        int | None,
        Option(
            min=1,
            max=_MAX_CONCURRENCY,
            help="Queued requests that an instance is given at once. [default: all it can run]",
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.async_output is not None:
            check_uri("async-output", self.async_output)
        elif self.async_concurrency:
            raise SettingsError("--async-concurrency needs --async-output")

    def concurrency(self, capacity: int) -> int:
        """How many requests an instance is given, of the `capacity` that it can run at once."""
        if self.async_output is None:
            return capacity
        if (self.async_concurrency or 0) > capacity:
            raise SettingsError(
                f"--async-concurrency is {self.async_concurrency}, but an instance runs {capacity} "
                "requests at once. The rest are safer in SageMaker's queue than in the server's."
            )
        return self.async_concurrency or min(capacity, _MAX_CONCURRENCY)

    def environment(self, given: Mapping[str, str]) -> dict[str, str]:
        """An answer that SageMaker cuts off is lost, so the server sends what it has before."""
        if self.async_output is None:
            return {}
        seconds = given.get(DEADLINE_VARIABLE, "").strip() or str(_LONGEST_CALL - 10)
        if float(seconds) >= _LONGEST_CALL:
            raise SettingsError(
                f"{DEADLINE_VARIABLE} must be below {_LONGEST_CALL}, when SageMaker ends a call"
            )
        if float(seconds) <= 60:
            log.warning("%s ends asynchronous answers after %s s", DEADLINE_VARIABLE, seconds)
        return {DEADLINE_VARIABLE: seconds}

    def for_config(self, capacity: int, key: str | None) -> dict[str, Any]:
        if self.async_output is None:
            return {}
        folder = self.async_output.rstrip("/")
        output = {"S3OutputPath": f"{folder}/", "S3FailurePath": f"{folder}/failures/"}
        return {
            "AsyncInferenceConfig": {
                "OutputConfig": output | ({"KmsKeyId": key} if key else {}),
                "ClientConfig": {"MaxConcurrentInvocationsPerInstance": self.concurrency(capacity)},
            }
        }
