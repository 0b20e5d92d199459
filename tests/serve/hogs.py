"""Requests that ask a great deal of a server, past its limits and just within them."""

import json
import random
from functools import cache

from laguna_cli.api import limits
from tests.serve.wire import CHAT, PLAIN, body_for

ENDLESS = {"max_tokens": 3000, "ignore_eos": True}


def strict_tools(count, seed=0):
    """No two seeds share a grammar."""
    properties = {"path": {"type": "string"}, "lines": {"type": "array", "items": {"type": "integer"}}}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    functions = [{"name": f"tool_{seed}_{number}", "parameters": schema, "strict": True} for number in range(count)]
    return CHAT, body_for(CHAT, tools=[{"type": "function", "function": each} for each in functions])


def biases(count, n):
    return CHAT, body_for(CHAT, logit_bias=dict.fromkeys(map(str, range(count)), 1), n=n, **ENDLESS)


def empty_lists(count):
    return CHAT, body_for(CHAT, metadata=[[]] * count, max_tokens=1)


def long_prompt(tokens, n=1):
    return PLAIN, {"prompt": random.Random(tokens).choices(range(30, 500), k=tokens), "n": n, **ENDLESS}


def messages(count):
    return CHAT, {"messages": [{"role": "user", "content": "a"}] * count, "max_tokens": 1}


def several(n):
    return CHAT, body_for(CHAT, n=n, **ENDLESS)


def hard_grammar(seed):
    """One that is slow to compile."""
    properties = {f"key_{seed}_{number}": {"type": "string", "maxLength": 40 + number} for number in range(400)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return CHAT, body_for(CHAT, response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def encoded(request):
    route, body = request
    return route, json.dumps(body, separators=(",", ":")).encode()


@cache
def past_the_limits():
    """Each with words of its refusal."""
    return {
        "2,048 tools": encoded(strict_tools(limits.MAX_TOOLS + 1)),
        "1,024 ids in logit_bias": encoded(biases(limits.MAX_BIASES + 1, n=128)),
        "300,000 lists": encoded(empty_lists(limits.MAX_STRUCTURES)),
        "20,000 messages": encoded(messages(limits.MAX_MESSAGES + 1)),
    }


@cache
def within_the_limits():
    """For a client to send and then leave. They fit a context of 4,096 tokens."""
    return [*map(encoded, (several(64), biases(500, n=128), long_prompt(4000, n=128), hard_grammar(0)))]
