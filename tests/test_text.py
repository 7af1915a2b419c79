"""Streamed text and stop strings, on Mixtral's real tokenizer."""

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from neuron_mixtral import NeuronMixtralError
from neuron_mixtral.text.stream import Detokenizer, StopFilter
from neuron_mixtral.text.tokenizer import Tokenizer
from tests import models

REFERENCE = sentencepiece.SentencePieceProcessor(str(models.SENTENCEPIECE))


@pytest.fixture(scope="module")
def tokenizer(talker):
    return Tokenizer.load(talker.path)


@pytest.fixture(scope="module")
def model(talker):
    with talker.load() as loaded:
        yield loaded


def pieces(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt, starts_text=False)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


@pytest.mark.parametrize(
    ("prompt", "tokens", "expected"),
    [
        ([1], [22557, 1526], ["Hello", " world", ""]),
        ([1, 22557], [1526], [" world", ""]),
        ([1], [28705, 22557], ["", " Hello", ""]),
        ([1, 22557], [243, 162, 169, 156], ["", "", "", "\U0001f999", ""]),
        ([1, 22557, 243, 162], [169, 156], ["", "\U0001f999", ""]),
        ([1, 22557], [243, 162], ["", "", "\ufffd"]),
        ([1, 22557], [29137, 13], ["\ufffd", "\n", ""]),
        ([1, 22557], [13, 243, 1526], ["\n", "", "\ufffd world", ""]),
        ([1, 22557], [2, 32001, 1526], ["", "", " world", ""]),  # special, and beyond the tokenizer
    ],
)
def test_each_piece_comes_as_soon_as_it_is_known(tokenizer, prompt, tokens, expected):
    assert pieces(tokenizer, prompt, tokens) == expected


@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁")), cut=st.integers(0, 5))
def test_any_text_streams_as_sentencepiece_decodes_it(tokenizer, text, cut):
    prompt, tokens = REFERENCE.encode("a b c d e")[:cut], REFERENCE.encode(text)
    streamed = "".join(pieces(tokenizer, [1, *prompt], tokens))
    assert REFERENCE.decode(prompt) + streamed == REFERENCE.decode(prompt + tokens)


def test_only_a_possible_stop_is_held_back():
    stops = StopFilter(["DEFGHIJ"])
    sent = [stops.add(text, False) for text in ("AB", "CDE", "x", "DEF", "G", "HI", "J!")]
    assert sent == ["AB", "C", "DEx", "", "", "", ""]
    assert stops.matched == "DEFGHIJ"


@given(
    parts=st.lists(st.text("ab", max_size=4), min_size=1),
    stops=st.lists(st.text("ab", min_size=1, max_size=5), max_size=3),
)
def test_a_stop_does_not_depend_on_how_the_text_was_cut(parts, stops):
    text = expected = "".join(parts)
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, ending))]
            break
    stream, sent = StopFilter(stops), ""
    for index, part in enumerate(parts):
        if not stream.matched:
            sent += stream.add(part, final=index == len(parts) - 1)
    assert sent == expected


@pytest.mark.parametrize("backend", ["torch", "sim"])
def test_generated_text_and_stop_strings(talker, backend):
    tokens = talker.greedy([1, 22557], 12)
    text = REFERENCE.decode([22557, *tokens]).removeprefix("Hello")
    boundary = len(REFERENCE.decode([22557, *tokens[:6]]).removeprefix("Hello"))
    stop = text[boundary - 1 : boundary + 2]  # across two tokens
    with talker.load(backend=backend) as model:
        assert model.generate("Hello", max_new_tokens=12).text == text
        done = model.generate("Hello", max_new_tokens=12, stop=stop)
        streamed = list(model.stream("Hello", max_new_tokens=12, stop=[stop]))
        unmet = model.generate("Hello", max_new_tokens=12, stop=text[-2:] + "never")
    assert (done.text, done.finish_reason) == (text[: text.index(stop)], "stop")
    assert "".join(piece.text for piece in streamed) == done.text
    assert [piece.finish_reason for piece in streamed][-2:] == [None, "stop"]
    assert (unmet.text, unmet.finish_reason) == (text, "length")


def test_a_stop_string_may_spell_a_special_token(model):
    done = model.generate("Hello", stop="<s>", logit_bias={1: 100})
    assert (done.token_ids, done.text, done.finish_reason) == ([1], "", "stop")


def test_there_is_exactly_one_bos(model):
    chat = model.chat([{"role": "user", "content": "Hi"}], max_new_tokens=1)
    assert chat.prompt_token_ids == [1, *REFERENCE.encode("[INST] Hi [/INST]")]
    for prompt in ("[INST] Hi [/INST]", "<s> [INST] Hi [/INST]"):
        assert model.generate(prompt, max_new_tokens=1).prompt_token_ids == chat.prompt_token_ids


def test_a_system_turn_works_where_the_template_has_none(model):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    done = model.chat(messages, max_new_tokens=5)
    assert done.prompt_token_ids == [1, *REFERENCE.encode("[INST] Be brief.\n\nHi [/INST]")]
    assert done.text == REFERENCE.decode(done.token_ids)
    assert "".join(piece.text for piece in model.stream(messages, max_new_tokens=5)) == done.text
    assert model.chat([messages, messages], max_new_tokens=5) == [done, done]
    with pytest.raises(NeuronMixtralError, match="roles must alternate"):
        model.chat([messages[1], {"role": "narrator", "content": "Hi"}])


def test_the_eos_of_either_the_config_or_the_tokenizer_ends_a_text(talker, tmp_path):
    saved = models.edited_copy(talker, tmp_path / "model", eos_token_id=[31000])
    (saved.path / "generation_config.json").unlink()
    with saved.load() as model:
        for eos in (2, 31000):
            done = model.generate("Hello", logit_bias={eos: 100})
            assert (done.token_ids, done.text, done.finish_reason) == ([eos], "", "eos")
        ignored = model.generate("Hello", logit_bias={2: 100}, ignore_eos=True, max_new_tokens=3)
    assert (ignored.token_ids, ignored.finish_reason) == ([2, 2, 2], "length")
