"""Lists everything that a user's program can depend on, one fact to a string."""

import dataclasses
import inspect
import json
from unittest import mock

import typer

import neuron_mixtral
from neuron_mixtral import compat
from neuron_mixtral.cli import serve
from neuron_mixtral.cli.main import app
from neuron_mixtral.serving.app import create_app
from neuron_mixtral.serving.service import Service
from neuron_mixtral.serving.settings import ServerSettings
from tests import commands


def python_names():
    for module in (neuron_mixtral, compat):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path
            if not inspect.isclass(value):
                yield from _arguments(path, value)
                continue
            if dataclasses.is_dataclass(value) or name.endswith("Config"):
                yield from _arguments(path, value)
            for member in dir(value):
                if not member.startswith("_") and not hasattr(Exception, member):
                    yield f"{path}.{member}"
                    if callable(getattr(value, member)):
                        yield from _arguments(f"{path}.{member}", getattr(value, member))


def _arguments(path, function):
    for index, (name, each) in enumerate(inspect.signature(function).parameters.items()):
        place = "keyword" if each.kind == each.KEYWORD_ONLY else f"argument {index}"
        if each.kind == each.VAR_KEYWORD:
            yield f"{path} takes further keywords"
        else:
            default = "" if each.default is each.empty else f" = {each.default!r}"
            yield f"{path} {place}: {name}{default}"


def flags(command=None, path="neuron-mixtral"):
    command = command or typer.main.get_command(app)
    positional = [each for each in command.params if each.param_type_name == "argument"]
    yield from (f"{path} argument {index}: {each.name}" for index, each in enumerate(positional))
    for each in command.params:
        if each not in positional:
            yield from (f"{path} {flag}" for flag in [*each.opts, *each.secondary_opts])
    for name, child in getattr(command, "commands", {}).items():
        yield from flags(child, f"{path} {name}")


def routes():
    for route in create_app(Service(ServerSettings())).routes:
        yield from (f"{method} {route.path}" for method in route.methods)


def variables(names):
    """The flag of `serve` that each environment variable sets."""
    for name in names:
        value = {"OPTION_TGI_COMPAT": "true", "OPTION_OUTPUT_FORMATTER": "sse"}.get(name, "7")
        yield from (f"{name} sets {flag}" for flag in serve.defaults({name: value}))


def json_fields(checkpoint, folder):
    """Needs the stand-in SDK."""
    artifact, cache = folder / "artifact", ("--cache-dir", folder / "cache")
    shape = *commands.SMALL, "--instance", "inf2.xlarge", *cache
    where = "--image", "123456789012.dkr.ecr.us-east-2.amazonaws.com/server", "--bucket", "models"
    role = "--role", "arn:aws:iam::123456789012:role/server"
    calls = {
        "compile": (checkpoint, "--output", artifact, *shape),
        "plan": (checkpoint, "--graphs", *shape),
        "generate": (artifact, "Hi", "--top-logprobs", 1, "--max-new-tokens", 1),
        "deploy": (artifact, "--dry-run", *where, *role),
        "verify": ("--backend", "torch"),
        "cache list": cache,
        "cache prune": ("--all", *cache),
    }
    for command, arguments in calls.items():
        with mock.patch("signal.signal"):
            [record] = commands.run(*command.split(), *arguments, "--json").records()
        yield from _keys(f"{command} --json ", record)
    yield from _keys("manifest ", json.loads((artifact / "manifest.json").read_text()), depth=2)


def _keys(path, value, depth=2):
    if isinstance(value, list):
        for each in value:
            yield from _keys(path, each, depth)
    elif isinstance(value, dict) and depth:
        for key, each in value.items():
            yield path + key
            if key not in ("checksums", "top_logprobs", "versions"):  # their keys are data
                yield from _keys(f"{path}{key}.", each, depth - 1)
