"""`serve --detach`, `ps` and `stop`, with the real executable and real processes."""

import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import psutil
import pytest
from click.testing import CliRunner

from laguna_cli.commands.serve import find_or_start
from laguna_cli.main import main
from laguna_cli.options import model_options
from laguna_cli.serve import background
from tests.serve.wire import PLAIN, body_for, fetch, until
from tests.support.terminal import user  # noqa: F401


@pytest.fixture
def owner(user, monkeypatch):  # noqa: F811
    for kind in ("STATE", "CACHE", "CONFIG"):
        user.env[f"XDG_{kind}_HOME"] = str(user.folder / kind.lower())
        monkeypatch.setenv(f"XDG_{kind}_HOME", user.env[f"XDG_{kind}_HOME"])
    yield user
    laguna("stop")


def laguna(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def servers():
    return json.loads(laguna("ps", "--json").stdout)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_background_servers_life(owner, tiny):
    def reply():
        body = body_for(PLAIN, max_tokens=8, temperature=1000, seed=1, ignore_eos=True)
        return fetch(server["url"], PLAIN, body, {"x-api-key": "secret"}).json["choices"][0]["text"]

    (owner.folder / "model").symlink_to(tiny)
    owner.env |= {"LAGUNA_API_KEY": "secret"}
    command = ("serve", "--detach", "-m", "model", "--device", "cpu", "--port", "0", "--idle", "2s")
    with ThreadPoolExecutor(2) as threads:
        starts = list(threads.map(lambda _: owner.run(*command), range(2)))
    assert [start.returncode for start in starts] == [0, 0], starts
    assert sorted("is running already" in start.stderr for start in starts) == [False, True]

    [server] = servers()
    front = psutil.Process(server["pid"])
    [engine] = front.children()
    expected = reply()
    assert "secret" not in repr([front.cmdline(), server, Path(server["log"]).read_text()])
    assert Path(server["log"]).stat().st_mode & 0o777 == 0o600
    assert server["url"] in laguna("ps").stdout

    until(lambda: servers()[0]["state"] == "asleep")
    assert has_ended(engine)
    [waiting] = front.children()
    waiting.kill()
    until(lambda: has_ended(waiting))
    assert reply() == expected

    assert not any("libtorch" in each.path for each in front.memory_maps())  # so it can hold nothing on a card
    engines = front.children()
    assert any("libtorch" in each.path for each in engines[0].memory_maps())
    assert "Stopped the server" in laguna("stop").stderr
    assert all(map(has_ended, engines))
    assert servers() == []
    assert "Traceback" not in Path(server["log"]).read_text()


def test_a_start_that_fails_gives_the_servers_own_error(owner, tiny):
    done = laguna("serve", "--detach", "-m", tiny, "--device", "cpu", "--port", 0, "--max-context", "1M")
    assert done.exit_code == 3
    assert "--max-context is 1,048,576" in done.stderr
    assert servers() == []


def test_ctrl_c_takes_back_a_start_that_has_only_just_begun(owner, tiny, monkeypatch):
    def interrupted(*arguments, run=subprocess.run, **options):
        run(*arguments, **options)
        assert servers()
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(subprocess, "run", interrupted)
    assert laguna("serve", "--detach", "-m", tiny, "--device", "cpu", "--port", 0).exit_code == 130
    until(lambda: not servers())


def test_a_port_in_use_is_refused_before_anything_starts(owner):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = laguna("serve", "--detach", "--port", taken.getsockname()[1])
    assert done.exit_code == 2
    assert "is in use" in done.stderr


def test_stop_signals_only_a_server(owner):
    assert "No server is running" in laguna("stop").stderr
    assert laguna("stop", os.getpid()).exit_code == 2


@pytest.mark.parametrize("time", ["0", "0s", "15", "-1m", "soon"])
def test_an_idle_time_needs_a_unit_and_a_length(time):
    assert "is not a time" in laguna("serve", "--idle", time).stderr


def test_another_command_starts_a_server_with_the_defaults_of_serve(owner, monkeypatch):
    config = owner.folder / "config" / "laguna" / "config.toml"
    config.parent.mkdir(parents=True)
    config.write_text('[serve]\napi-key = "k"\nmodel = "s"\nkv-bits = 8\ntemperature = 0.5\n')
    calls = []
    monkeypatch.setattr(background, "find_or_start", lambda *arguments: calls.append(arguments))
    other = click.command("other")(model_options(find_or_start))
    monkeypatch.setattr(main, "get_command", lambda *at, get=main.get_command: get(*at) or other)
    assert laguna("other", "-m", "smol", "--quiet").exit_code == 0
    [(wanted, options, any_port)] = calls
    assert (wanted.model, wanted.kv_bits) == ("smol", None)
    assert (options.settings.model, options.settings.kv_bits, options.settings.concurrency) == ("smol", 8, 32)
    assert (options.policy.api_key, options.policy.choices.temperature) == ("k", 0.5)
    assert options.policy.cache_disk == 16 << 30
    assert (options.policy.idle, options.policy.quiet, any_port) == (900, True, True)
