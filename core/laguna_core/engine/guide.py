"""Follows a reply through its grammar, with llguidance, and says which tokens may come next."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from itertools import count

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from laguna_core.engine.choices import ChoiceMatcher, only
from laguna_core.settings import Constraint
from laguna_core.text.codec import Codec
from laguna_core.text.grammar import LIMITS, first_cause

COMPILERS = 4  # threads, so that a hard grammar holds up no easy one
KEPT_GRAMMARS = 32
Matcher = LLMatcher | ChoiceMatcher


class _Tokens:
    """The codec as `TokenizerWrapper` wants it. No text of a grammar matches a control token."""

    bos_token_id = None

    def __init__(self, codec: Codec, vocab: int) -> None:
        self.tokens = [codec.token_bytes(token) for token in range(vocab)]
        self.eos_token_id = min(codec.stop_ids)
        self.special_token_ids = sorted(token for token in codec.control_ids | codec.stop_ids if token < vocab)
        self._encode = codec.encode
        self._by_byte = {spelled[0]: token for token, spelled in enumerate(self.tokens) if len(spelled) == 1}

    def __call__(self, text: str) -> list[int]:
        """The ids of forced text, which must spell exactly that, whatever the tokenizer normalises or prepends."""
        ids, wanted = self._encode(text), text.encode()
        exact = b"".join(self.tokens[token] for token in ids) == wanted
        return ids if exact else [self._by_byte[byte] for byte in wanted]


def _tokenizer(codec: Codec, vocab: int) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Tokens(codec, vocab)))


def _compile(tokenizer: Future[LLTokenizer], constraint: Constraint) -> Matcher:
    tokens = tokenizer.result()
    if constraint.choices:
        return ChoiceMatcher(map(tokens.tokenize_str, constraint.choices), tokens.eos_token, tokens.vocab_size)
    matcher = LLMatcher(tokens, constraint.grammar, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()  # the first is the slowest, and copies keep what it built
    return matcher


class Grammars:
    """Compiles grammars on other threads, while the engine goes on, and keeps the latest."""

    def __init__(self, codec: Codec, vocab: int) -> None:
        pool = ThreadPoolExecutor(COMPILERS, "laguna-grammar")
        tokenizer = pool.submit(_tokenizer, codec, vocab)

        @lru_cache(KEPT_GRAMMARS)
        def matcher(constraint: Constraint) -> Future[Matcher]:
            return pool.submit(_compile, tokenizer, constraint)

        self.matcher = matcher


class Guide:
    """The reasoning is free, but for the end tokens: a reply must get to its answer."""

    def __init__(self, unused: Matcher, codec: Codec, vocab: int, reasoning: bool) -> None:
        self.error = first_cause(unused.get_error()) if unused.is_error() else None
        self._unused, self._matcher = unused, unused.deep_copy()
        self._answer: list[int] = []
        self._reasoning = reasoning
        self._think_end = codec.think_end
        self._ends = sorted(token for token in codec.stop_ids if token < vocab)
        self._free = bytes(byte ^ 0xFF for byte in only(self._ends, vocab))

    @property
    def satisfied(self) -> bool:
        """Whether the answer may end here."""
        return not self._reasoning and self._matcher.is_accepting()

    @property
    def complete(self) -> bool:
        """Whether it must."""
        return not self._reasoning and self._matcher.is_stopped() and not self._matcher.is_error()

    def push(self, token: int) -> bool:
        """False, with an `error`, if the grammar cannot take it."""
        if self._reasoning:
            self._reasoning = token != self._think_end
        elif token not in self._ends:
            self._answer.append(token)
            if not self._matcher.consume_token(token):
                self.error = first_cause(self._matcher.get_error())
                return False
        return True

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return [] if self._reasoning else self._matcher.compute_ff_tokens()

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        """The next token's mask, then the one after each draft as far as they are allowed. The drafts are undone.

        Where llguidance gives up, the list ends early, with an `error` that counts only if the reply gets there.
        """
        matcher, reasoning, masks, taken = self._matcher, self._reasoning, [], 0
        for row in count():
            mask = self._free if reasoning else self._mask()
            if matcher.is_error():
                self.error = first_cause(matcher.get_error())
                break
            masks.append(mask)
            if row == len(drafts) or (draft := drafts[row]) in self._ends or not mask[draft >> 3] >> (draft & 7) & 1:
                break
            if reasoning:
                reasoning = draft != self._think_end
            else:
                taken += matcher.consume_token(draft)
        if matcher.is_error() or (taken and not matcher.rollback(taken)):  # an error would stay for good
            self._matcher = self._unused.deep_copy()
            self._matcher.consume_tokens(self._answer)
        return masks

    def _mask(self) -> bytes:
        """llguidance knows one end token, and a model may have several."""
        mask = self._matcher.compute_bitmask()[: len(self._free)]
        if not mask[self._ends[0] >> 3] >> (self._ends[0] & 7) & 1:
            return mask
        widened = bytearray(mask)
        for token in self._ends:
            widened[token >> 3] |= 1 << (token & 7)
        return bytes(widened)
