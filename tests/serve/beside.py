"""Measures what one client's heavy request costs the others, with a tiny model on the CPU. Not in CI.

    python -m tests.serve.beside [WORD...]

Each case whose name has one of the words gets a server of its own. A stream runs throughout, and a one-token request
is sent beside the heavy one. The figures are that request's time, the stream's longest silence, and the most that the
server's memory grew.
"""

import http.client
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil

from tests.serve import hogs
from tests.serve.agents import write_model
from tests.serve.scripted import serving
from tests.serve.wire import CHAT, begin, body_for, fetch

QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
CONTEXT = 262_144
HEAD_START = 2  # seconds
WATCHED = 5  # seconds, at least
PATIENCE = 25  # seconds


def sent(*requests, leave=False):
    def start(server, stack):
        connections = [stack.enter_context(closing(begin(server.url, *each))) for each in bodies]
        if leave:
            time.sleep(0.3)
            for connection in connections:
                connection.close()
        return None if leave else connections[0]

    bodies = [hogs.encoded(request) for request in requests]
    return start


def batch_run(server, stack):
    rows = server.folder / "rows.jsonl"
    rows.write_text("".join(json.dumps({"prompt": f"Row {number}", **hogs.ENDLESS}) + "\n" for number in range(200)))
    command = [sys.executable, "-m", "laguna_cli", "run", rows, *server.model_flags]
    run = stack.enter_context(subprocess.Popen(command, env=server.environment, **QUIET))
    stack.callback(run.kill)
    while not re.search(r"^laguna_requests_running \d\d", fetch(server.url, "/metrics").text, re.MULTILINE):
        assert run.poll() is None, run.stderr.read()
        time.sleep(0.2)


CASES = {
    "nothing": lambda: lambda server, stack: None,
    "laguna run": lambda: batch_run,
    "n 64": lambda: sent(hogs.several(64)),
    "a 30K prompt": lambda: sent(hogs.long_prompt(30_000)),
    "4 x 3,000 strict tools, left": lambda: sent(*(hogs.strict_tools(3000, seed) for seed in range(4)), leave=True),
    "4 x 1,000 strict tools, left": lambda: sent(*(hogs.strict_tools(1000, seed) for seed in range(4)), leave=True),
    "49,000 biases, n 128": lambda: sent(hogs.biases(49_000, n=128)),
    "1,024 biases, n 128": lambda: sent(hogs.biases(1024, n=128)),
    "30 MB of []": lambda: sent(hogs.empty_lists(10_000_000)),
    "0.9 MB of []": lambda: sent(hogs.empty_lists(299_000)),
    "a 250K prompt, n 128": lambda: sent(hogs.long_prompt(250_000, n=128)),
    "a 250K prompt, n 1": lambda: sent(hogs.long_prompt(250_000)),
    "a 250K prompt, n 16": lambda: sent(hogs.long_prompt(250_000, n=16)),
    "800,000 messages": lambda: sent(hogs.messages(800_000)),
    "20,000 messages": lambda: sent(hogs.messages(20_000)),
    "a hard grammar, left": lambda: sent(hogs.hard_grammar(0), leave=True),
}


class Watcher(threading.Thread):
    """Notes when each piece of a long stream arrives."""

    def __init__(self, url):
        super().__init__(daemon=True)
        self.url = url
        self.times = []

    def run(self):
        body = body_for(CHAT, stream=True, max_tokens=50_000, ignore_eos=True, think=False)
        with suppress(OSError, http.client.HTTPException), closing(begin(self.url, CHAT, body)) as connection:
            for line in connection.getresponse():
                if line.startswith(b"data: "):
                    self.times.append(time.monotonic())

    def longest_silence(self, since):
        times = [since, *(each for each in self.times if each > since), time.monotonic()]
        return max(later - earlier for earlier, later in zip(times, times[1:], strict=False))


def memory(server):
    process = psutil.Process(server.process.pid)
    total = 0
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.Error):
            total += each.memory_info().rss
    return total


def one_token(url, seconds):
    began = time.monotonic()
    with suppress(OSError, http.client.HTTPException):
        assert fetch(url, CHAT, body_for(CHAT, "Quick", max_tokens=1)).status == 200
        seconds.append(time.monotonic() - began)


def status_of(connection):
    """Of the heavy request, if it has been answered."""
    if connection is None:
        return "-"
    connection.sock.settimeout(0.01)
    try:
        return connection.getresponse().status
    except TimeoutError:
        return "running"


def measure(server, start):
    one_token(server.url, [])
    watcher = Watcher(server.url)
    watcher.start()
    time.sleep(1)
    before = peak = memory(server)
    seconds = []
    probe = threading.Timer(HEAD_START, one_token, (server.url, seconds))
    probe.daemon = True
    with ExitStack() as stack:
        began = time.monotonic()
        connection = start(server, stack)
        probe.start()
        started = time.monotonic()
        while time.monotonic() - started < (WATCHED if seconds else HEAD_START + PATIENCE):
            peak = max(peak, memory(server))
            time.sleep(0.05)
        answered = f"{seconds[0]:.2f} s" if seconds else f"none in {PATIENCE} s"
        silence = watcher.longest_silence(began)
        return f"{answered:>13} {silence:7.2f} s {(peak - before) >> 20:6} MiB  {status_of(connection)}"


def write_long_model(folder):
    write_model(folder, None)
    config = json.loads((folder / "config.json").read_text())
    config["max_position_embeddings"] = CONTEXT
    rope = config["rope_parameters"]["full_attention"]
    rope["original_max_position_embeddings"] = int(CONTEXT / rope["factor"])
    (folder / "config.json").write_text(json.dumps(config))


def main(*words):
    print(f"{'beside':30} {'one token':>13} {'silence':>9} {'growth':>10}  its status")
    with tempfile.TemporaryDirectory() as name:
        model = Path(name) / "model"
        write_long_model(model)
        flags = ["-m", str(model), "--device", "cpu", "--drafter", "none"]
        for number, (case, make) in enumerate(CASES.items()):
            if words and not any(word in case for word in words):
                continue
            folder = Path(name) / str(number)
            folder.mkdir()
            with serving(folder, *flags, "--grace", 0) as server:
                server.model_flags = flags
                print(f"{case:30} {measure(server, make())}", flush=True)
                server.process.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
