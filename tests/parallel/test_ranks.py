"""Real ranks on the CPU: their tokens, and how they end."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest
import torch

from laguna_core.errors import EngineError, UsageError
from laguna_core.events import Finished
from laguna_core.parallel.ranks import Ranks
from laguna_kernels.layout import MAX_CHUNKS
from tests.support.engines import engine_for, random_tokens, request, right_up_to, run_all
from tests.support.paths import PYTHONPATH

PAGED = {"kv_pool": 512, "max_context": 2048, "concurrency": 2}
LONG = random_tokens(1130)
SHORT = random_tokens(50, seed=1)


def replies(engine, truth=None):
    """A paged chat of two turns beside a sampled request, then scripted drafts, then a cancelled request."""
    context = engine.open_context()
    first, sampled = run_all(engine, [request(LONG, 30, context), request(SHORT, 12, temperature=1.0, top_k=20)])
    second = engine.generate(request((*LONG, *first.token_ids, *SHORT[:9]), 8, context))
    engine.close_context(context)
    engine.tune(draft_tokens=5)
    scripted = engine.generate(request(SHORT, 16, proposer=truth and right_up_to(3, SHORT, truth)))
    engine.tune(draft_tokens=0)
    number = engine.submit(request(SHORT, 100))
    engine.step()
    engine.step()
    engine.cancel(number)
    (cancelled,) = (event for event in engine.step() if isinstance(event, Finished))
    return first, sampled, second, scripted, cancelled


def recording_logits(engine):
    """Of the last row of each prefill chunk. Tokens alone could miss a small term that one rank leaves out."""
    seen = []
    ops = engine.runner.ops

    def sample(logits, rows, out):
        seen.extend([logits.clone()] * (len(out) == MAX_CHUNKS))
        type(ops).sample(ops, logits, rows, out)

    ops.sample = sample
    return seen


@pytest.fixture(scope="module")
def alone(model):
    engine = engine_for(**model, draft_tokens=0, overlap=False, **PAGED)
    logits = recording_logits(engine)
    return replies(engine), logits


def draw_other_tokens(engine):
    engine.runner.ops.sample = lambda logits, rows, out: out.fill_(0)


def kill_a_rank(engine):
    engine.runner.ranks.processes[1].kill()


@pytest.mark.parametrize(
    ("ranks", "fault", "message"),
    [
        (2, draw_other_tokens, "Rank 1 of 2 failed, so all ranks were stopped. It drew other tokens"),
        (4, kill_a_rank, "Rank 2 of 4 was ended by signal 9.*all ranks were stopped"),
    ],
)
def test_ranks_give_the_tokens_of_one_process_and_stop_at_a_fault(model, alone, tmp_path, ranks, fault, message):
    expected, logits = alone
    engine = engine_for(**model, tp=ranks, **PAGED)
    engine.tune(overlap=ranks == 2)  # as on a GPU, where cycles are chained
    seen = recording_logits(engine)
    first, _, second, scripted, _ = actual = replies(engine, expected[3].token_ids)
    assert [reply.token_ids for reply in actual[:4]] == [reply.token_ids for reply in expected[:4]]
    assert actual[4].finish_reason == "cancelled"
    assert actual[4].token_ids[:2] == expected[4].token_ids[:2]
    torch.testing.assert_close(seen, logits, atol=1e-3, rtol=0)
    assert first.stats.paged
    assert first.stats.drafted
    assert second.stats.cached_tokens > 1130
    assert scripted.stats.accepted

    with pytest.raises(UsageError, match="not in this model's vocabulary"):
        engine.submit(request([9999]))
    context = engine.open_context()
    turn = (*LONG[:600], *engine.generate(request(LONG[:600], 5, context)).token_ids, 40, 41)
    engine.save_context(context, tmp_path / "kv")
    unbroken = engine.generate(request(turn, 8, context, logprobs=0))
    engine.restore_context(context, tmp_path / "kv")
    restored = engine.generate(request(turn, 8, context, logprobs=0))
    assert restored.stats.prefilled_tokens == 3
    assert restored.logprobs == unbroken.logprobs
    assert len(engine.generate(request(SHORT, 6, temperature=2.0, seed=None)).token_ids) == 6  # one seed for all

    engine.submit(request(SHORT, 1000))
    engine.step()
    fault(engine)
    while engine.busy:
        events = engine.step()
    assert re.search(message, events[-1].error)
    assert all(process.poll() is not None for process in engine.runner.ranks.processes)
    assert not engine.runner.ranks.folder.exists()
    with pytest.raises(EngineError, match=message):
        engine.step()


def test_a_rank_that_hangs_is_named(model, monkeypatch):
    engine = engine_for(**model, tp=2, max_context=256)
    monkeypatch.setattr("laguna_core.parallel.ranks.HUNG_BEATS", 3)
    engine.runner.ranks.processes[0].send_signal(signal.SIGSTOP)
    with pytest.raises(EngineError, match="Rank 1 of 2 failed.*hung for 3 s"):
        engine.generate(request(SHORT))


def test_a_start_that_fails_halfway_leaves_no_rank_or_folder(tmp_path, monkeypatch):
    started = []
    popen = subprocess.Popen

    def start_only_one(*arguments, **options):
        if started:
            raise OSError("Too many open files")
        started.append(popen(*arguments, **options))
        return started[0]

    monkeypatch.setattr(subprocess, "Popen", start_only_one)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(OSError, match="Too many"):
        Ranks(3)
    assert started[0].poll() == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


def test_the_executable_gives_the_same_rows_and_its_ranks_die_with_it(model, alone, tmp_path):
    rows = tmp_path / "rows.jsonl"
    out = tmp_path / "out.jsonl"
    prompts = [{"prompt_token_ids": LONG, "max_tokens": 30}, {"prompt_token_ids": SHORT, "max_tokens": 1900}]
    rows.write_text("".join(json.dumps(row | {"ignore_eos": True, "temperature": 0}) + "\n" for row in prompts))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (model | PAGED | {"concurrency": 1}).items()]
    command = [sys.executable, "-m", "laguna_cli", "run", rows, "-o", "-", "--token-ids", "--device=cpu", "--tp=2"]
    environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": PYTHONPATH}
    with (
        out.open("w") as errors,
        subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, stderr=errors, env=environment) as parent,
    ):
        try:
            line = parent.stdout.readline()
            assert line, out.read_text()
            (child,) = psutil.Process(parent.pid).children()
            assert os.getsid(child.pid) != os.getsid(parent.pid)  # so Ctrl-C does not reach it
            listening = [each.laddr.ip for each in child.net_connections()]
        finally:
            parent.send_signal(signal.SIGKILL)
    assert json.loads(line)["token_ids"] == list(alone[0][0].token_ids)
    assert set(listening) == {"127.0.0.1"}
    assert "2 ranks" in out.read_text()
    for _ in range(100):
        if not psutil.wait_procs([child], 0.1)[1] or child.status() == psutil.STATUS_ZOMBIE:
            break
    else:
        pytest.fail("the rank outlived its parent")
    assert not list(tmp_path.glob("laguna-ranks-*"))
