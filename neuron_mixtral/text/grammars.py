"""Compiles grammars for one vocabulary, and follows an answer through one."""

import re
from collections.abc import Collection
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from neuron_mixtral.errors import RequestError
from neuron_mixtral.text.tokenizer import Tokenizer

CACHED = 64
# llguidance's own limits bound the work for one mask, which is done on the engine's thread.
_LIMITS = LLParserLimits(verbose_errors=False)
# Its messages point into the Lark text and quote it, and the caller wrote none of that.
_LARK_PARTS = re.compile(r"^at \d+\(\d+\): |failed to compile JSON schema: |\n *\d+ \| .*", re.S)


class Grammars:
    """Safe to use from several threads. Compiling releases the GIL."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._size = vocab_size
        self._vocabulary = LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, vocab_size)))
        self._compiled = lru_cache(CACHED)(self._compile)

    def follower(self, name: str, grammar: str, endings: Collection[int]) -> "Follower":
        """`name` is for messages. `endings` are allowed only where the grammar may end."""
        matcher = self._compiled(grammar)
        if isinstance(matcher, str):
            raise RequestError(f"{name} is invalid or not supported: {matcher}")
        bits = mask_of(frozenset(endings), self._size)
        return Follower(name, matcher, self._vocabulary, bits)

    def _compile(self, grammar: str) -> LLMatcher | str:
        """A matcher that is only ever copied, or what is wrong with the grammar."""
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # some faults show only now
        return _fault(matcher) if matcher.is_error() else matcher


@lru_cache(16)
def mask_of(tokens: frozenset[int], vocab_size: int, inverted: bool = False) -> np.ndarray:
    """The mask that allows `tokens`, or all the others. It is shared, so never changed."""
    flags = np.zeros(-(-vocab_size // 32) * 32, bool)
    flags[:vocab_size] = inverted
    flags[list(tokens)] = not inverted
    return np.packbits(flags, bitorder="little").view(np.int32)


class Follower:
    """The `Constraint` for one answer under one grammar."""

    def __init__(
        self, name: str, start: LLMatcher, vocabulary: LLTokenizer, endings: np.ndarray
    ) -> None:
        self._name, self._start, self._vocabulary = name, start, vocabulary
        self._endings = endings

    @cached_property
    def _matcher(self) -> LLMatcher:
        """Copied only now, so that requests that wait take no memory for it."""
        return self._start.deep_copy()

    def allowed(self) -> np.ndarray:
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32).copy()
        self._check()
        word, bit = divmod(self._vocabulary.eos_token, 32)
        may_end = int(words[word]) >> bit & 1
        words[word] ^= may_end << bit
        mask = words[: len(self._endings)].view(np.int32)
        mask = mask | self._endings if may_end else mask & ~self._endings
        if not mask.any():
            raise RequestError(f"no token but a stop token can continue {self._name}")
        return mask

    def accept(self, token: int) -> None:
        if not int(self._endings[token // 32]) >> token % 32 & 1:
            self._matcher.consume_token(token)
            self._check()

    def accept_text(self, text: str) -> None:
        self._matcher.consume_tokens(self._vocabulary.greedy_tokenize(text))
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"{self._name} cannot be followed further: {_fault(self._matcher)}")


class _Vocabulary:
    """The bytes that the detokenizer writes for each id, so that the two cannot disagree.

    The end token is one past the model's last, since each request has endings of its own.
    """

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        spelled = [*map(tokenizer.token_bytes, range(size)), b""]
        self.tokens = [data or b"<%d>" % id_ for id_, data in enumerate(spelled)]
        self.special_token_ids = [
            id_ for id_, data in enumerate(spelled) if not data or tokenizer.is_special(id_)
        ]
        self.bos_token_id, self.eos_token_id = None, size

    def __call__(self, text: bytes) -> list[int]:
        """llguidance asks for tokens only to force them, which no grammar here does."""
        return []


def _fault(matcher: LLMatcher) -> str:
    message = _LARK_PARTS.sub("", matcher.get_error()).replace("<non-verbose/>", "")
    message = message.replace("NoExtensionBias", "no text matches it")
    message = " ".join(message.partition("Enable 'coerce_one_of'")[0].split())
    return message if len(message) <= 400 else f"{message[:200]} ... {message[-200:]}"
