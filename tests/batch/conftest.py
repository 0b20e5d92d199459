"""A `run` fixture: the real command, in this process, over the scripted engine."""

import json
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from laguna_cli.main import main
from tests.batch.scripted import Script


@pytest.fixture
def run(tmp_path, monkeypatch):
    """`rows` is a list of objects or raw lines, the bytes of a file, or None to leave in.jsonl as it is."""
    monkeypatch.chdir(tmp_path)

    def run(rows, *flags, file="in.jsonl", out="out.jsonl", stdin=None, **script):
        if isinstance(rows, list):
            rows = "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows).encode()
        if rows is not None:
            (tmp_path / file).write_bytes(rows)
        engine = Script(**script)
        with monkeypatch.context() as patch:
            for name, module in engine.modules().items():
                patch.setitem(sys.modules, name, module)
            arguments = ["run", str(file), *(["-o", out] if out else []), *map(str, flags)]
            result = CliRunner().invoke(main, arguments, input=stdin, catch_exceptions=False)
        if out and (tmp_path / f"{out}.results.jsonl").exists():
            out = f"{out}.results.jsonl"
        written = (tmp_path / out).read_text() if out and (tmp_path / out).is_file() else result.stdout
        shown = result.exit_code == 2 or "--dry-run" in flags
        results = None if shown else [json.loads(line) for line in written.splitlines()]
        return SimpleNamespace(
            status=result.exit_code, stdout=result.stdout, stderr=result.stderr, results=results, engine=engine
        )

    return run
