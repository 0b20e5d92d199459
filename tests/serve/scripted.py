"""`laguna` with the real engine and cache, whose model is made to say what a script says.

`python -m tests.serve.scripted FOLDER serve ...` reads FOLDER/script.json at each request: a list of rules, of which
the last that matches gives the reply. Without a match the model speaks for itself.
"""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.launcher import change_engine
from tests.support.paths import PYTHONPATH


def rule(say, when="", after=None, pause=0):
    """`when` is in the prompt, which has `after` replies. `say` has its tags spelled. A token takes `pause` seconds."""
    return {"say": say, "when": when, "after": after, "pause": pause}


class Process:
    """A server on a free port of loopback, with `folder` as its home."""

    def __init__(self, folder, *flags, launcher=None):
        self.folder = folder
        self._log = folder / "stderr"
        self.environment = os.environ | {
            "PYTHONPATH": PYTHONPATH,
            "XDG_STATE_HOME": str(folder),
            "OMP_NUM_THREADS": "1",
        }
        self.script()
        launcher = launcher or ("tests.serve.scripted", folder)
        command = [sys.executable, "-m", *launcher, "serve", "--port", "0", *flags]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, env=self.environment, stdin=subprocess.DEVNULL, stderr=log)

    def wait_for(self, pattern):
        while not (found := re.search(pattern, self.log())):
            assert self.process.poll() is None or re.search(pattern, self.log()), self.log()
            time.sleep(0.05)
        return found

    def log(self):
        return self._log.read_text()

    def script(self, *rules):
        (self.folder / "script.json").write_text(json.dumps(rules))

    def prompts(self):
        return _lines(self.folder / "prompts.jsonl")

    def replies(self):
        """Each one's counters, and the `after` of its rule."""
        return _lines(self.folder / "replies.jsonl")


def _lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@contextmanager
def serving(folder, *flags, launcher=None):
    server = Process(folder, *map(str, flags), launcher=launcher)
    try:
        server.url = server.wait_for(r"at (http://\S+)")[1]
        yield server
    finally:
        server.process.terminate()
        try:
            server.process.wait(60)
        finally:
            server.process.kill()


def scripted_output(folder):
    """A stand-in for the engine's `Output`."""
    from laguna_core.engine.output import Output

    class Scripted(Output):
        def __init__(self, sequence, request, codec, *more):
            super().__init__(sequence, request, codec, *more)
            self._said_before = request.prompt.reply_tokens
            prompt = codec.decode(request.prompt.token_ids[: len(request.prompt.token_ids) - self._said_before])
            with (folder / "prompts.jsonl").open("a") as file:
                print(json.dumps(prompt), file=file)
            self._script = None
            self._pause = 0
            self._after = None
            replies = prompt.count("</assistant>")
            for each in json.loads((folder / "script.json").read_text()):
                if each["when"] in prompt and each["after"] in (None, replies):
                    say = each["say"] if prompt.endswith("<think>") else each["say"].split("</think>")[-1]
                    self._script = codec.raw(say + "</assistant>")[len(codec.raw("")) :]
                    self._pause = each["pause"]
                    self._after = each["after"]

        def take(self, position, sample, *more):
            time.sleep(self._pause)
            said = position - self.sequence.prompt_length + self._said_before
            forced = self._script[said] if self._script else sample
            return super().take(position, forced, *more)

        def report(self):
            if self.reason is not None:
                with (folder / "replies.jsonl").open("a") as file:
                    print(json.dumps({"after": self._after, **vars(self.stats())}), file=file)
            return super().report()

    return Scripted


def _main(folder, *arguments):
    from laguna_cli.main import main

    def follow_script():
        from laguna_core.engine import engine

        engine.Output = scripted_output(folder)

    change_engine(follow_script, arguments, ("tests.serve.scripted", str(folder)))
    main(arguments, prog_name="laguna")


if __name__ == "__main__":
    _main(Path(sys.argv[1]), *sys.argv[2:])
