"""Tables that an earlier release began still open and resume whole.

tests/released/tables holds what 354c39b wrote with SmolLM2, under FLAGS and --limit: 4 for the CSV, 2 for Parquet.
"""

import csv
import json
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest

FOLDER = Path(__file__).resolve().parents[1] / "released" / "tables"
FLAGS = "--model smol-135m --device cpu --seed 1 --choices good,bad --logprobs 0".split()  # noqa: SIM905
TEMPLATES = {"csv": "Classify: {{ text }}", "parquet": "Classify: {{ text }} {{ score }}"}


def results(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def rows(path):
    if path.suffix == ".parquet":
        return pyarrow.parquet.read_table(path).to_pylist()
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter=";"))


@pytest.fixture
def resume(run, tmp_path):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)

    def resume(kind, *flags):
        settings = results(FOLDER / f"begun.{kind}.results.jsonl")[0]["laguna"]["settings"]
        fingerprint = {key: value for key, value in settings.items() if not key.startswith("--")}
        flags = (*FLAGS, "--template", TEMPLATES[kind], *flags)
        return run(None, *flags, file=f"reviews.{kind}", out=f"begun.{kind}", fingerprint=fingerprint)

    return resume


@pytest.mark.parametrize(("kind", "begun"), [("csv", 4), ("parquet", 2)])
def test_every_result_is_kept_and_only_the_other_rows_run(resume, kind, begun):
    done = resume(kind)
    assert done.status == 0
    assert len(done.engine.requests) == 2
    assert done.results[:begun] == results(FOLDER / f"begun.{kind}.results.jsonl")
    table = rows(Path(f"begun.{kind}"))
    assert len(table) == begun + 2
    assert table[:begun] == rows(FOLDER / f"begun.{kind}")
    assert not [*Path().glob("*edited*"), *Path().glob("*superseded")]


def test_a_note_says_how_the_remaining_rows_differ(resume):
    done = resume("csv")
    assert "choosing was sampled and is now greedy" in done.stderr
    assert "logprobs_scope was the whole reply and is now the answer" in done.stderr
    assert {request.sampling.temperature for request in done.engine.requests} == {0}


def test_a_finished_table_is_written_again_byte_for_byte_without_the_model(resume):
    Path("begun.csv").unlink()
    done = resume("csv", "--limit", 4)
    assert done.engine.loads == 0
    assert Path("begun.csv").read_bytes() == (FOLDER / "begun.csv").read_bytes()
