"""The kinds of work that a running server is timed on. Every count of tokens in a result is the server's own."""

import random
import string
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from statistics import median

from laguna_cli.measure.client import Address, Client, Message, Reply
from laguna_core.errors import EngineError

CLIENTS = 32
_REPEATS = 3
_TURNS = 5
_PROBE_WORDS = 64
_FEWEST_TOKENS = 8

Figures = dict[str, float]


def prompt_of(words: int) -> Message:
    """Made-up words that no run repeats, so that none of them is in the server's cache."""
    text = " ".join("".join(random.choices(string.ascii_lowercase, k=3)) for _ in range(words))
    return {"role": "user", "content": text}


class Work:
    """Each kind is a method. Prompts and replies are `shrink` times shorter than their usual lengths."""

    def __init__(self, address: Address, client: Client, model: str, shrink: int) -> None:
        self._address = address
        self._client = client
        self._model = model
        self._shrink = shrink
        short = client.complete(model, [prompt_of(_PROBE_WORDS)], _FEWEST_TOKENS).prompt_tokens
        long = client.complete(model, [prompt_of(3 * _PROBE_WORDS)], _FEWEST_TOKENS).prompt_tokens
        if long <= short:
            raise EngineError(f"{address.url} counts no more tokens in a longer prompt, so its counts cannot be used.")
        self._word_tokens = (long - short) / (2 * _PROBE_WORDS)
        self._template_tokens = short - _PROBE_WORDS * self._word_tokens

    def decode(self) -> Figures:
        self._ask([self._prompt(1024)], 32)  # warms up
        replies = [self._ask([self._prompt(1024)], 200) for _ in range(_REPEATS)]
        return {
            "prompt_tokens": median(reply.prompt_tokens for reply in replies),
            "reply_tokens": median(reply.tokens for reply in replies),
            "first_token_ms": 1000 * median(reply.first_s for reply in replies),
            "tok_s": median(map(self._rate, replies)),
        }

    def agent(self) -> Figures:
        """One conversation. Each turn sends the last reply back, with about 1K more."""
        messages = [self._prompt(32_000)]
        cold = self._ask(messages, 100)
        turns = [cold]
        for _ in range(_TURNS):
            messages += [turns[-1].message, self._prompt(1000)]
            turns.append(self._ask(messages, 100))
        later = turns[1:]
        return {
            "prompt_tokens": median(turn.prompt_tokens for turn in later),
            "cold_first_token_ms": 1000 * cold.first_s,
            "first_token_ms": 1000 * median(turn.first_s for turn in later),
            "worst_first_token_ms": 1000 * max(turn.first_s for turn in later),
            "tok_s": median(map(self._rate, later)),
        }

    def rows(self) -> Figures:
        self._at_once([self._prompt(150) for _ in range(CLIENTS)])  # warms up
        prompts = [self._prompt(150) for _ in range(CLIENTS * max(1, 10 // self._shrink))]
        began = time.perf_counter()
        replies = self._at_once(prompts)
        seconds = time.perf_counter() - began
        return {
            "clients": CLIENTS,
            "rows": len(replies),
            "prompt_tokens": median(reply.prompt_tokens for reply in replies),
            "reply_tokens": median(reply.tokens for reply in replies),
            "rows_s": len(replies) / seconds,
        }

    def prefill(self) -> Figures:
        self._ask([self._prompt(8192)], _FEWEST_TOKENS)  # warms up
        replies = [self._ask([self._prompt(8192)], _FEWEST_TOKENS) for _ in range(_REPEATS)]
        return {
            "prompt_tokens": median(reply.prompt_tokens for reply in replies),
            "tok_s": median(reply.prompt_tokens / reply.first_s for reply in replies),
        }

    def _prompt(self, tokens: int) -> Message:
        return prompt_of(max(1, round((tokens / self._shrink - self._template_tokens) / self._word_tokens)))

    def _ask(self, messages: list[Message], tokens: int) -> Reply:
        return self._client.complete(self._model, messages, max(_FEWEST_TOKENS, tokens // self._shrink))

    def _at_once(self, prompts: list[Message]) -> list[Reply]:
        """Each thread keeps one connection. A failure or Ctrl-C drops the rows that have not begun."""
        own = threading.local()

        def connect() -> None:
            own.client = connections.enter_context(closing(Client(self._address)))

        def ask(prompt: Message) -> Reply:
            return own.client.complete(self._model, [prompt], _FEWEST_TOKENS)

        with ExitStack() as connections, ThreadPoolExecutor(CLIENTS, initializer=connect) as pool:
            return list(pool.map(ask, prompts))

    def _rate(self, reply: Reply) -> float:
        if not reply.rest_s:
            raise EngineError(f"{self._address.url} sent a reply in one piece. It must stream, and heed ignore_eos.")
        return (reply.tokens - 1) / reply.rest_s
