"""The real executable on a full-size XS checkpoint with random weights. It needs 25 GB of disk space."""

import json
import random
import shutil
import subprocess
import time

import psutil
import pytest
import torch

from laguna_core.bench import selftest
from laguna_core.checkpoint.pins import PINS
from laguna_core.checkpoint.synthetic import write_checkpoint, write_drafter
from laguna_core.platform.device import GIB, MIB
from tests.support.engines import random_tokens
from tests.support.terminal import user  # noqa: F401

pytestmark = pytest.mark.gpu
XS = PINS["xs"]


@pytest.fixture(scope="module")
def xs(tmp_path_factory):
    """The flags that choose it."""
    folder = tmp_path_factory.mktemp("xs")
    write_checkpoint(folder / "target", XS.shape, "cuda")
    write_drafter(folder / "drafter", XS.drafter_shape, XS.shape, "cuda")
    torch.cuda.empty_cache()
    yield "--model", str(folder / "target"), "--drafter", str(folder / "drafter")
    shutil.rmtree(folder)


def used_vram(pid):
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    used = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    return int(used.get(str(pid), 0)) * MIB


def watched_run(user, rows, *flags):  # noqa: F811
    """The results, and samples of what the driver counts for the process, its RAM, and the output's size."""
    source = user.folder / "in.jsonl"
    output = user.folder / "out.jsonl"
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    samples = []
    with (user.folder / "stderr").open("w+") as log:
        command = [*user.command, "run", str(source), "-o", str(output), *flags]
        process = psutil.Popen(command, env=user.env, stderr=log)
        while process.poll() is None:
            ram = process.memory_info().rss  # it is not reaped before the next poll
            samples.append((used_vram(process.pid), ram, output.stat().st_size if output.exists() else 0))
            time.sleep(0.1)
        log.seek(0)
        print(stderr := log.read())
        assert process.returncode == 0, stderr
    return [json.loads(line) for line in output.read_text().splitlines()], samples


def test_chat(user, xs):  # noqa: F811
    pytest.importorskip("prompt_toolkit")
    terminal = user.terminal("chat", *xs, "--max-tokens", "200", "--no-think", "--seed", "1", columns=200)
    terminal.enter("Hello")
    terminal.enter("And again")
    terminal.enter("/stats")
    terminal.submit("/exit")
    assert terminal.exit_status() == 0
    print(terminal.text[:300], terminal.text[-600:])
    assert "on cuda:0: shipped weights" in terminal.text or "on cuda:0: balanced weights" in terminal.text
    assert "cached" in terminal.text
    assert all(answer for _, answer in user.turns())


@pytest.mark.parametrize("card", [24, 12])
def test_a_long_exact_context_stays_within_the_card(user, xs, card):  # noqa: F811
    row = {"prompt_token_ids": random_tokens(261_000, vocab=XS.shape.vocab), "max_tokens": 1000, "ignore_eos": True}
    (result,), samples = watched_run(user, [row], *xs, "--vram", f"{card}GiB", "--ram", "32GiB")
    vram, ram = (max(sample[part] for sample in samples) for part in (0, 1))
    print(f"{card} GiB: peak VRAM {vram / GIB:.2f} GiB, peak RAM {ram / GIB:.2f} GiB", result["stats"])
    assert "balanced weights" in (user.folder / "stderr").read_text()
    assert result["usage"]["completion_tokens"] == 1000
    assert not result["stats"]["paged"]
    assert result["stats"]["expert_miss_rate"] > 0
    assert (card - 3) * GIB < vram <= (card - 1) * GIB


@pytest.mark.parametrize(("card", "ram", "pinned"), [(8, 16, 6), (12, 32, 1)])
def test_a_small_pc_gives_a_large_cards_tokens_within_its_limits(user, xs, card, ram, pinned):  # noqa: F811
    sampling = {"max_tokens": 40, "ignore_eos": True, "logprobs": 1, "seed": 0}
    rows = [{"prompt_token_ids": random_tokens(length, vocab=XS.shape.vocab), **sampling} for length in (40, 5000)]
    common = (*xs, "--weights", "balanced", "--kv-bits", "8")
    expected, _ = watched_run(user, rows, *common, "--max-context", "8K")
    (user.folder / "out.jsonl").unlink()
    limits = ("--vram", f"{card}GiB", "--ram", f"{ram}GiB", "--pinned", f"{pinned}GiB")
    results, samples = watched_run(user, rows, *common, *limits)
    assert [result["logprobs"] for result in results] == [result["logprobs"] for result in expected]
    assert all(len(result["logprobs"]) == 40 for result in results)
    assert all(result["stats"]["expert_miss_rate"] > 0 for result in results)
    assert max(sample[0] for sample in samples) <= (card - 1) * GIB


def test_a_mixed_batch_on_a_24_gb_card_does_not_grow(user, xs):  # noqa: F811
    chance = random.Random(0)
    rows = []
    for number in range(2000):
        length = 24_000 if number % 500 == 100 else 3000 if number % 50 == 7 else chance.randrange(1, 400)
        row = {"prompt_token_ids": random_tokens(length, number, XS.shape.vocab)}
        if number % 10 == 3:
            row = {"prompt": f"Question {number}", "system": "Be brief. " * 30}
        rows.append(row | {"max_tokens": chance.choice((1, 4, 8, 16, 24)), "temperature": number % 2})
    results, samples = watched_run(user, rows, *xs, "--vram", "24GiB")
    assert [result["line"] for result in results] == list(range(1, 2001))
    assert not any(result["stats"]["paged"] for result in results)
    assert sum(result["usage"]["cached_tokens"] > 0 for result in results) > 150
    half = samples[-1][2] // 2
    early, late = (max(vram for vram, _, size in samples if (size > half) == second) for second in (False, True))
    print(f"peak VRAM {early / MIB:.0f} MiB in the first half, {late / MIB:.0f} MiB in the second")
    assert 20 * GIB < late <= early + 16 * MIB
    assert early < 23 * GIB


def test_the_self_test_tells_random_weights_from_a_broken_engine(user, xs):  # noqa: F811
    done = user.run("doctor", "--self-test", "--json", *xs, "--vram", "24GiB")
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    print(*(f"{name}: {check['status']}, {check['detail']}" for name, check in checks.items()), sep="\n")
    assert [checks[name]["status"] for name in ("load", *selftest.TESTS)] == ["ok", "fail", "ok", "fail", "fail"]
    assert done.returncode == 3
