"""`neuron-mixtral generate`."""

import json
import sys
import time
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from neuron_mixtral.cli import answers
from neuron_mixtral.cli.inputs import Defaults, Job, prompt_job, read_jobs, read_json, request_for
from neuron_mixtral.cli.options import (
    Json,
    LoadFlags,
    OptionFlags,
    Source,
    flag_groups,
    integer_list,
)
from neuron_mixtral.core import progress
from neuron_mixtral.core.options import Options
from neuron_mixtral.core.sampling_params import SamplingParams
from neuron_mixtral.errors import RequestError
from neuron_mixtral.text.tools.offer import read_tools
from neuron_mixtral.text.variables import read_variables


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
    use_adapter: Annotated[
        str | None, Option(metavar="NAME", help="Answer with this one of the --adapter flags.")
    ] = None

    def params(self) -> SamplingParams:
        values = asdict(self)
        values["adapter"] = values.pop("use_adapter")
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
    context: Context,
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
    output: Annotated[
        Path | None, Option(help="Write a JSON line for each prompt here. Run again to resume.")
    ] = None,
    chat_template_kwargs: Annotated[
        str | None, Option(metavar="JSON|FILE", help="For a chat: variables for its template.")
    ] = None,
) -> None:
    """Answer prompts, all in one batch."""
    options, params, tool_settings = flags.options(), sampling.params(), tool_flags.settings()
    adapters = options.adapters or {}
    if params.adapter is not None and params.adapter not in adapters:
        raise RequestError(f"--use-adapter needs --adapter {params.adapter}=SOURCE to load it")
    variables = {}
    if chat_template_kwargs is not None:
        variables = read_json("--chat-template-kwargs", chat_template_kwargs)
    sources = {name: context.get_parameter_source(name) for name in context.params}
    given = Defaults(
        chat,
        params,
        tool_settings,
        read_tools(**tool_settings),
        read_variables(variables),
        {name for name, origin in sources.items() if origin and origin.name != "DEFAULT"},
        answers.BaseNotice(adapters),
    )
    if not (prompts or input_file):
        raise RequestError("give at least one prompt, or --input")
    if output is not None:
        from neuron_mixtral.cli.batch.run import run_job

        run_job(source, options, given, prompts or [], input_file, output)
        return
    jobs = [prompt_job(f"prompt {n}", p, given) for n, p in enumerate(prompts or [], 1)]
    jobs += read_jobs(input_file, given) if input_file else []
    # On a terminal the answers themselves show progress, and a bar would write over them.
    _print_answers(source, options, jobs, as_json, bool(input_file) and not sys.stdout.isatty())


def _print_answers(
    source: str, options: Options, jobs: list[Job], as_json: bool, shows_progress: bool
) -> None:
    asked = (job.params for job in jobs)
    if not as_json and any(p.logprobs or p.top_logprobs or p.prompt_logprobs for p in asked):
        raise RequestError("log-probabilities are printed only with --json")
    from neuron_mixtral.engine.session import Session

    with closing(Session(source, options)) as session:
        requests = [request_for(job, session) for job in jobs]
        began, tokens = time.perf_counter(), 0
        ended = zip(jobs, session.completions(requests), strict=True)
        for job, done in progress.track(ended, "Answering", len(jobs)) if shows_progress else ended:
            tokens += len(done.token_ids)
            if as_json:
                print(json.dumps(job.label | answers.json_fields(done)), flush=True)
            else:
                answers.show(job, done, len(jobs) > 1, session.prompts.tokenizer is not None)
        answers.log_speed(tokens, began)
