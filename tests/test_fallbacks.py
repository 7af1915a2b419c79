"""`compile` with a stand-in compiler that refuses things."""

import json

import pytest

from neuron_mixtral import NeuronMixtral
from tests import commands, models


@pytest.fixture
def compile_(sdk, one_layer, tmp_path, monkeypatch):
    def run(*flags, refuse="", fault=""):
        monkeypatch.setenv("STAND_IN_REFUSE", refuse)
        monkeypatch.setenv("STAND_IN_FAULT", fault)
        monkeypatch.setenv("STAND_IN_VERSION", tmp_path.name)  # so that it has no NEFF cached
        where = "--output", tmp_path / "artifact", "--target", "inf2", "--jobs", "1"
        return commands.run("compile", one_layer.path, *commands.SMALL, *where, *flags)

    return run


@pytest.mark.parametrize(
    ("refuse", "changes"),
    [
        (
            "flag experts pages width=8",
            {
                "flags public": "unrecognized arguments",
                "page_size 96": "gather",
                "experts all": "dynamic-slice",
                "chunk_size 8": "NCC_EBVF030",
            },
        ),
        ("batch=2 pick", {"sampling host": "NCC_EVRF001", "batch_size 1": "NCC_EBVF030"}),
    ],
    ids=["plainest", "fewer-rows"],
)
def test_refusals_end_in_an_artifact_with_the_right_answers(
    compile_, one_layer, tmp_path, caplog, refuse, changes
):
    assert compile_(refuse=refuse).status == 0
    manifest = json.loads((tmp_path / "artifact/manifest.json").read_text())
    assert [each["change"] for each in manifest["fallbacks"]] == list(changes)
    for each in manifest["fallbacks"]:
        assert changes[each["change"]] in each["reason"]
        assert f"Trying again with {each['change']}." in caplog.text
    assert ("--internal-enable-dge-levels" in manifest["compiler_flags"]) == ("flag" not in refuse)
    with NeuronMixtral.from_pretrained(tmp_path / "artifact", backend="neuron") as model:
        prompts = models.prompts(1, 9, 40, 20)
        for done in model.generate(prompts, max_new_tokens=5, logprobs=True, top_logprobs=3):
            one_layer.assert_matches(done)


def test_loading_serves_what_its_own_fallbacks_leave(sdk, one_layer, tmp_path, monkeypatch, caplog):
    """The batch is too large, and then the graph for drafts too wide."""
    monkeypatch.setenv("STAND_IN_REFUSE", "width=8 batch=2")
    monkeypatch.setenv("STAND_IN_VERSION", tmp_path.name)
    with one_layer.load(backend="neuron", tp_degree=1, chunk_size=8, speculate=9) as model:
        for done in model.generate(models.prompts(1, 9, 20), max_new_tokens=3, logprobs=True):
            one_layer.assert_matches(done)
    assert "with batch_size 1." in caplog.text and "with speculate 4." in caplog.text


def test_fallbacks_can_be_turned_off(compile_, caplog):
    assert "unrecognized arguments" in compile_("--no-fallback", refuse="flag").error()
    assert "Trying again" not in caplog.text
    assert "--hlo-only" in compile_("--no-fallback", "--hlo-only").error()


@pytest.mark.parametrize("fault", ["memory", "kill"])
def test_a_host_out_of_memory_is_reported_at_once(compile_, caplog, fault):
    error = compile_(fault=fault).error()
    assert "host most likely ran out of memory; try fewer --jobs" in error
    assert "Trying again" not in caplog.text


def test_when_no_form_is_left_the_error_lists_those_tried(compile_, tmp_path):
    error = compile_(fault="fail").error()
    assert "NCC_EVRF001" in error
    assert "No plainer form is left, after: flags public; page_size 96" in error
    assert not (tmp_path / "artifact").exists()
