"""The server's own options. Each is a flag of `serve`."""

import logging
from dataclasses import dataclass
from typing import Annotated

from typer import Option

from neuron_mixtral.core import validation
from neuron_mixtral.errors import SettingsError

log = logging.getLogger(__name__)

DIALECT_NAMES = "tgi", "lmi", "lmi-sse", "lmi-tgi-compat"
DEFAULT_QUEUE = 128
_LMI_STREAMING = "asked", "always", "never"


@dataclass(frozen=True)
class ServerSettings:
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8080
    dialect: Annotated[
        str, Option(help='How {"inputs"} is answered: tgi, lmi, lmi-sse or lmi-tgi-compat.')
    ] = "tgi"
    model_name: Annotated[str | None, Option(help="The name in OpenAI replies.")] = None
    max_queue: Annotated[
        int | None,
        Option(min=0, help="Requests that may wait. [default: twice the batch, and at least 128]"),
    ] = None
    max_body_bytes: Annotated[int, Option(min=1, help="The largest request.")] = 25 * 2**20
    max_prompt_tokens: Annotated[int | None, Option(min=1, help="The longest prompt.")] = None
    deadline: Annotated[
        float | None, Option(help="Seconds after which a plain reply is sent as it stands.")
    ] = None
    step_timeout: Annotated[float, Option(help="Seconds after which a step counts as hung.")] = 120
    grace: Annotated[float, Option(help="Seconds that requests get after SIGTERM.")] = 25
    api_key: Annotated[
        str | None, Option(help="Require this bearer token. Safer in NEURON_MIXTRAL_API_KEY.")
    ] = None
    allow_compile: Annotated[
        bool, Option("--allow-compile", help="On Neuron, compile a checkpoint before serving.")
    ] = False
    max_reply_bytes: Annotated[
        int, Option(min=1, help="The most of one reply that is held in memory.")
    ] = 256 * 2**20
    client_timeout: Annotated[
        float, Option(help="Seconds that a client may stall while it sends or reads.")
    ] = 60
    lmi_streaming: Annotated[
        str, Option(help="When an LMI dialect streams: asked, always or never.")
    ] = "asked"

    def __post_init__(self) -> None:
        validation.choice(SettingsError, "dialect", self.dialect, DIALECT_NAMES)
        validation.choice(SettingsError, "lmi_streaming", self.lmi_streaming, _LMI_STREAMING)
        if self.lmi_streaming != "asked" and self.dialect == "tgi":
            log.warning("lmi_streaming has no effect on the tgi dialect")
        validation.number(SettingsError, "client_timeout", self.client_timeout, 0.001)
        validation.number(SettingsError, "grace", self.grace, 0)
        validation.number(SettingsError, "step_timeout", self.step_timeout, 0.001)
        if self.deadline is not None:
            validation.number(SettingsError, "deadline", self.deadline, 0.001)
        if self.api_key == "":
            raise SettingsError("api_key is empty; leave it out to serve without one")
