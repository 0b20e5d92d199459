"""`laguna chat` on the real engine."""

import json
import re

import pytest

from laguna_core.checkpoint.config import parse_model
from laguna_core.checkpoint.synthetic import write_checkpoint
from tests.support.tiny import CONFIG

GREEDY = ("--temperature", "0", "--no-think")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, parse_model(CONFIG), "cpu")
    return ("--model", str(folder), "--device", "cpu")


def last_figure(terminal, pattern):
    return int(re.findall(pattern, terminal.text)[-1].replace(",", ""))


def test_turns_retry_and_undo_do_not_prefill_the_history_again(user, model):
    pytest.importorskip("prompt_toolkit")
    terminal = user.terminal("chat", *model, *GREEDY, "--max-tokens", "12", columns=200)
    terminal.enter("a long first message " * 20)
    assert last_figure(terminal, r"prefill ([\d,]+)") > 400
    replies = []
    for lines in (["two"], ["/retry"], ["/undo", "two"]):
        for line in lines:
            terminal.enter(line)
        assert last_figure(terminal, r"prefill ([\d,]+)") < 100
        replies.append(user.turns()[1:])
    assert replies[0] == replies[1] == replies[2] and replies[0][0][1]
    terminal.send("\x04")
    assert terminal.exit_status() == 0


def test_a_piped_answer_is_the_text_that_run_gives(user, model):
    flags = (*model, *GREEDY, "--max-tokens", "24")
    row = json.loads(user.run("run", "-", *flags, stdin=b'{"prompt": "hello"}\n').stdout)
    done = user.run("chat", *flags, stdin=b"hello")
    assert row["text"] and (done.returncode, done.stdout) == (0, row["text"].removesuffix("\n") + "\n")


@pytest.mark.hub
def test_a_real_model_remembers_across_a_restart(user):
    flags = ("--temperature", "0", "--max-tokens", "16", "--device", "cpu")
    first = user.run("chat", "--model", "smol-135m", *flags, "What is the capital of France?")
    second = user.run("chat", "--continue", "--json", *flags, "And of Germany?")
    assert "Paris" in first.stdout and "Berlin" in json.loads(second.stdout)["text"]
