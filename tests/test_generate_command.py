import codecs
import json
import subprocess
import sys

import pytest

from tests import commands

FLAGS = "--backend", "torch", "--dtype", "float32", "--max-length", "64", "--max-new-tokens", "4"
PROMPTS = ["Hello", "Grüße, \u2028 [bold]$(x)"]


def generate(talker, *arguments):
    return commands.run("generate", talker.path, *FLAGS, *arguments)


@pytest.fixture(scope="module")
def clean(talker):
    return generate(talker, "--json", *PROMPTS).records()


def test_answers_are_those_of_transformers(talker, clean):
    assert clean[0]["prompt_token_ids"] == [1, 22557]
    for record in clean:
        assert record["token_ids"] == talker.greedy(record["prompt_token_ids"], 4)
    assert generate(talker, "Hello").out == clean[0]["text"] + "\n"


@pytest.mark.parametrize(
    ("suffix", "mark", "encoding", "newline"),
    [
        (".txt", codecs.BOM_UTF8, "utf-8", "\r\n"),
        (".txt", b"", "utf-16-be", "\r"),
        (".jsonl", codecs.BOM_UTF16_LE, "utf-16-le", "\r\n"),
        (".data", b"", "utf-8", "\n \n"),
    ],
)
def test_input_files_as_people_save_them(talker, clean, tmp_path, suffix, mark, encoding, newline):
    lines = [
        p if suffix == ".txt" else json.dumps({"prompt": p}, ensure_ascii=False) for p in PROMPTS
    ]
    path = (tmp_path / "prompts").with_suffix(suffix)
    path.write_bytes(mark + newline.join(["", *lines, "", ""]).encode(encoding))
    assert generate(talker, "--json", "--input", path).records() == clean


def test_a_json_line_may_hold_messages_and_settings(talker, tmp_path):
    line = {"messages": [{"role": "user", "content": "Hi"}], "max_new_tokens": 2.0}
    line |= {"prompt": None, "top_p": None}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    plain, own = generate(
        talker, "--json", "--chat", "Hi", "--input", tmp_path / "in.jsonl"
    ).records()
    assert own["token_ids"] == plain["token_ids"][:2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": \n', "line 3 is not one JSON value"),
        (b'{"text": "a"}', 'line 1 must be an object with either "prompt" or "messages"'),
        (b'{"prompt": "a", "top_p": 2}', "line 1: top_p must be from 0 to 1"),
        (b'"a"\n{"prompt": [40000]}', "line 2: token id 40000"),
        (b'"a"\n"caf\xe9"', "not valid UTF-8 on line 2"),
        (b'{"messages": [{"role": "User", "content": "a"}]}', "role of message 0 is 'User'"),
        (b"\n\n", "has no prompts"),
    ],
)
def test_a_bad_input_file_is_named_with_its_line(talker, tmp_path, content, message):
    (tmp_path / "in.jsonl").write_bytes(content)
    assert message in generate(talker, "--input", tmp_path / "in.jsonl").error()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "give at least one prompt"),
        (("Hi", "--batch-size", "1;2"), "integers with commas between"),
        (("Hi", "--logprobs"), "only with --json"),
        (("Hi", "--logit-bias", "5"), "must look like"),
    ],
)
def test_bad_flags(talker, arguments, message):
    assert message in generate(talker, *arguments).error()


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", *commands.COMMAND[1:], "generate", "--help"]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--max-new-tokens" in ran.stdout
    assert "torch" not in ran.stderr
