"""`neuron-mixtral generate`."""

import json
import logging
import time
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from neuron_mixtral.cli.inputs import Defaults, Job, prompt_job, read_jobs, read_json
from neuron_mixtral.cli.options import (
    Json,
    LoadFlags,
    OptionFlags,
    Source,
    flag_groups,
    integer_list,
)
from neuron_mixtral.core import terminal
from neuron_mixtral.core.completion import Completion
from neuron_mixtral.core.sampling_params import SamplingParams
from neuron_mixtral.errors import RequestError
from neuron_mixtral.text.tools.offer import read_tools

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SamplingFlags:
    max_new_tokens: Annotated[int, Option(help="The most tokens in an answer.")] = 256
    min_new_tokens: Annotated[int, Option(help="The fewest tokens in an answer.")] = 0
    do_sample: Annotated[
        bool | None, Option(help="Sample. Implied by --temperature and by filters like --top-k.")
    ] = None
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None
    top_k: Annotated[int, Option(help="Keep the k likeliest tokens; 0 keeps all.")] = 0
    top_p: Annotated[float, Option(help="Keep the likeliest tokens up to this mass.")] = 1.0
    min_p: Annotated[float, Option(help="Drop tokens below this share of the likeliest.")] = 0.0
    repetition_penalty: Annotated[float, Option(help="As in transformers; 1 is none.")] = 1.0
    presence_penalty: Annotated[float, Option(help="As in OpenAI's API.")] = 0.0
    frequency_penalty: Annotated[float, Option(help="As in OpenAI's API.")] = 0.0
    logit_bias: Annotated[str | None, Option(metavar="ID=BIAS,...", help="Added to logits.")] = None
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None
    stop: Annotated[list[str] | None, Option(help="End at this text; may be repeated.")] = None
    stop_token_ids: Annotated[str | None, Option(metavar="ID,...", help="End at these.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the end token.")] = False
    logprobs: Annotated[bool, Option("--logprobs", help="With --json: one for each token.")] = False
    top_logprobs: Annotated[int, Option(help="With --json: this many alternatives a token.")] = 0
    typical_p: Annotated[
        float | None, Option(help="Keep the most typical tokens up to this mass.")
    ] = None
    cache_salt: Annotated[str | None, Option(help="Share cached prompts only under this salt.")] = (
        None
    )
    prompt_logprobs: Annotated[
        bool, Option("--prompt-logprobs", help="With --json: one for each token of the prompt.")
    ] = False
    json_schema: Annotated[
        str | None, Option(metavar="JSON|FILE", help="Answer in JSON that fits this schema.")
    ] = None
    regex: Annotated[str | None, Option(help="Answer with a text that matches this.")] = None

    def params(self) -> SamplingParams:
        values = asdict(self)
        if self.typical_p is None:
            del values["typical_p"]
        if self.json_schema is not None:
            values["json_schema"] = read_json("--json-schema", self.json_schema)
        if self.stop_token_ids is not None:
            values["stop_token_ids"] = integer_list("stop_token_ids", self.stop_token_ids)
        if self.logit_bias is not None:
            try:
                pairs = (pair.split("=") for pair in self.logit_bias.split(","))
                values["logit_bias"] = {int(id_): float(bias) for id_, bias in pairs}
            except ValueError:
                raise RequestError(
                    f"logit_bias must look like 42=1.5,7=-100, not {self.logit_bias!r}"
                ) from None
        return SamplingParams(**values)


@dataclass(frozen=True)
class ToolFlags:
    tools: Annotated[
        str | None, Option(metavar="JSON|FILE", help="For a chat: a list in OpenAI's shape.")
    ] = None
    tool_choice: Annotated[
        str | None, Option(help="auto, none, required, or the name of the tool to call.")
    ] = None
    parallel_tool_calls: Annotated[bool, Option(help="Allow several calls in an answer.")] = True

    def settings(self) -> dict[str, Any]:
        values = asdict(self)
        if self.tools is not None:
            values["tools"] = read_json("--tools", self.tools)
        if self.tool_choice not in (None, "auto", "none", "required"):
            values["tool_choice"] = {"function": {"name": self.tool_choice}}
        return values


@flag_groups(sampling=SamplingFlags, tool_flags=ToolFlags, flags=LoadFlags)
def generate(
    source: Source,
    sampling: SamplingFlags,
    tool_flags: ToolFlags,
    flags: OptionFlags,
    prompts: Annotated[list[str] | None, Argument(help="The texts to continue.")] = None,
    input_file: Annotated[
        Path | None,
        Option("--input", help="A text or JSON Lines file, a prompt a line; - is stdin."),
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Send each prompt as a user's message.")] = False,
    as_json: Json = False,
) -> None:
    """Answer prompts, all in one batch."""
    tool_settings = tool_flags.settings()
    given = Defaults(chat, sampling.params(), tool_settings, read_tools(**tool_settings))
    jobs = [prompt_job(f"prompt {n}", p, given) for n, p in enumerate(prompts or [], 1)]
    jobs += read_jobs(input_file, given) if input_file else []
    if not jobs:
        raise RequestError("give at least one prompt, or --input")
    asked = (job.params for job in jobs)
    if not as_json and any(p.logprobs or p.top_logprobs or p.prompt_logprobs for p in asked):
        raise RequestError("log-probabilities are printed only with --json")

    options = flags.options()
    from neuron_mixtral.engine.session import Session

    with closing(Session(source, options)) as session:
        requests = []
        for job in jobs:
            try:
                requests += session.requests([job.prompt], job.params, {}, job.is_chat, job.tools)
            except RequestError as fault:
                raise RequestError(f"{job.origin}: {fault}") from None
        began, tokens = time.perf_counter(), 0
        for job, done in zip(jobs, session.completions(requests), strict=True):
            tokens += len(done.token_ids)
            if as_json:
                fields = {name: value for name, value in asdict(done).items() if value is not None}
                print(json.dumps(fields), flush=True)
            else:
                _show(job, done, len(jobs) > 1, session.prompts.tokenizer is not None)
        seconds = time.perf_counter() - began
    log.info("%d new tokens in %.1f s (%.1f tokens/s)", tokens, seconds, tokens / seconds)


def _show(job: Job, done: Completion, with_heading: bool, has_text: bool) -> None:
    if with_heading:
        prompt = job.prompt[-1].get("content") if job.is_chat else job.prompt
        print(terminal.visible(f"> {json.dumps(prompt, ensure_ascii=False)}"))
    answer = done.text if has_text else " ".join(map(str, done.token_ids))
    calls = (json.dumps(call, ensure_ascii=False) for call in done.tool_calls or ())
    answer = "\n".join(filter(None, [answer, *calls]))
    print(terminal.for_stdout(answer), end="\n\n" if with_heading else "\n", flush=True)
