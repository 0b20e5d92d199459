"""`laguna run --replicas` on real Ray workers, with the real engine in float32 on the CPU. All of it is on loopback."""

import ipaddress
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from click.testing import CliRunner

from laguna_cli.main import main
from laguna_core.errors import MachineError
from tests.support.tiny import tiny_laguna

ROOT = Path(__file__).resolve().parents[2]
ROWS = 24
HEAD = """
import os, sys
from laguna_cli.batch.cluster import private_ray
with private_ray(cpus=2, gpus=0) as address:
    print(address, os.environ["RAY_AUTH_TOKEN"], flush=True)
    sys.stdin.read()
"""
needs_ray = pytest.mark.skipif(find_spec("ray") is None, reason="Ray is not installed")


def python(*arguments, environment=(), **options):
    paths = os.pathsep.join(str(ROOT / folder) for folder in (".", "core", "kernels"))
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"} | dict(environment)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, text=True, **pipes, **options)


def comparable(lines):
    """Results without what depends on timing and on a row's neighbours."""
    results = [json.loads(line) for line in lines.splitlines()]
    return [result | {"stats": None, "usage": result["usage"] | {"cached_tokens": None}} for result in results]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A model and rows in one folder, and the results of one process."""
    folder = tmp_path_factory.mktemp("replicas")
    tiny_laguna(folder / "model", quantised=False)
    rows = [{"id": n, "prompt": f"Question {n}", "max_tokens": 6 + n * 7 % 12, "ignore_eos": True} for n in range(ROWS)]
    (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["run", "in.jsonl", "--model", "model", "--device", "cpu", "--seed", "1", "--temperature", "1"]
    flags += ["--token-ids", "--concurrency", "2"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        alone = CliRunner().invoke(main, flags, catch_exceptions=False)
    assert alone.exit_code == 0, alone.stderr
    return SimpleNamespace(folder=folder, flags=flags, alone=comparable(alone.stdout))


@pytest.fixture
def start(job):
    processes = []

    def start(*flags, **environment):
        command = "-m", "laguna_cli", *job.flags, *flags
        processes.append(python(*command, environment=environment, cwd=job.folder, start_new_session=True))
        return processes[-1]

    yield start
    for process in processes:
        process.terminate()
        process.wait()


@pytest.fixture(scope="module")
def head():
    """A cluster of two CPUs with another working folder, and what a run needs to join it."""
    with python("-c", HEAD) as process:
        line = process.stdout.readline()
        assert line, process.stderr.read()
        address, token = line.split()
        environment = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        yield SimpleNamespace(address=address, environment=environment)
        process.communicate()


def workers(process):
    """Waits for the model to load, and gives the workers' process ids."""
    said = ""
    for line in process.stderr:
        if line.startswith("Ready:"):
            return [int(pid) for pid in re.findall(r"pid (\d+)", line)]
        said += line
    raise AssertionError(said)


def wait_for_a_row(process, output):
    while process.poll() is None and b"\n" not in output.read_bytes():
        time.sleep(0.002)


def footprint(process):
    """The processes that a run has started, and Ray's temporary folder."""
    children = psutil.Process(process.pid).children(recursive=True)
    words = " ".join(word for child in children for word in child.cmdline())
    assert "dashboard.py" not in words
    folder = Path(re.search(r"--temp[-_]dir=(\S+)", words)[1])
    assert folder.is_dir()
    return children, folder


def assert_gone(children, folder):
    assert [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE] == []
    assert not folder.exists()


def listening(processes):
    found = [each for process in processes for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
    return [ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:")) for each in found]


@needs_ray
def test_a_private_ray_gives_the_results_of_one_process_when_a_worker_is_killed(job, start):
    with socket.create_server(("127.0.0.1", 0)) as decoy:
        process = start("--replicas", 2, RAY_ADDRESS=f"127.0.0.1:{decoy.getsockname()[1]}")
        victim, _ = workers(process)
        decoy.setblocking(False)
        with pytest.raises(BlockingIOError):
            decoy.accept()
    first = process.stdout.readline()
    process.send_signal(signal.SIGSTOP)  # the run must not end while it is being inspected
    try:
        children, folder = footprint(process)
        addresses = listening([psutil.Process(process.pid), *children])
        os.kill(victim, signal.SIGKILL)
    finally:
        process.send_signal(signal.SIGCONT)
    rest, stderr = process.stdout.read(), process.stderr.read()

    assert process.wait() == 0, stderr
    assert comparable(first + rest) == job.alone
    assert re.search(rf"Lost worker 1 \(pid {victim} .* Redoing its [1-4] rows? on the 1 left", stderr)
    assert f"{ROWS} answered" in stderr
    assert f"\n{sum(len(result['token_ids']) for result in job.alone)} tokens in" in stderr
    assert addresses and all(address.is_loopback for address in addresses)
    assert_gone(children, folder)


@needs_ray
def test_ctrl_c_leaves_nothing_behind_and_two_workers_on_a_cluster_finish_the_run(job, start, head, tmp_path):
    output = tmp_path / "out.jsonl"
    process = start("--replicas", 1, "-o", output)
    workers(process)
    left = footprint(process)
    wait_for_a_row(process, output)
    os.killpg(process.pid, signal.SIGINT)
    stderr = process.stderr.read()
    assert process.wait() == 130, stderr
    assert "To resume" in stderr and "Traceback" not in stderr
    assert_gone(*left)

    process = start("--replicas", 2, "--ray", head.address, "-o", output, **head.environment)
    stderr = process.stderr.read()
    assert process.wait() == 0, stderr
    assert "on 2 CPU workers" in stderr and "from an earlier run" in stderr and "Lost" not in stderr
    assert comparable(output.read_text()) == job.alone


@needs_ray
def test_losing_every_worker_stops_a_run_that_one_process_can_finish(job, start, head, tmp_path, monkeypatch):
    output = tmp_path / "out.jsonl"
    process = start("--replicas", 1, "--ray", head.address, "-o", output, **head.environment)
    [worker] = workers(process)
    wait_for_a_row(process, output)
    os.kill(worker, signal.SIGKILL)
    stderr = process.stderr.read()
    assert process.wait() == 3, stderr
    assert "Every worker was lost" in stderr and "Traceback" not in stderr

    monkeypatch.chdir(job.folder)
    assert "from an earlier run" in CliRunner().invoke(main, [*job.flags, "-o", str(output)]).stderr
    assert comparable(output.read_text()) == job.alone


@needs_ray
def test_too_few_gpus_is_an_error(start, head):
    process = start("--replicas", 2, "--ray", head.address, "--device", "cuda", **head.environment)
    assert "needs 2 GPUs, and the cluster has 0 free of 0" in process.stderr.read()
    assert process.wait() == 3


@needs_ray
def test_a_dead_address_is_an_error(run):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = run([{"prompt": "a"}], "--replicas", 1, "--ray", f"127.0.0.1:{closed.getsockname()[1]}")
    assert result.status == 3 and "Cannot join the Ray cluster" in result.stderr


@needs_ray
def test_workers_that_differ_are_refused_by_name():
    from laguna_cli.batch.replicas import check_agreement

    same = {"model": "xs@1", "kv_pool": 4096}
    check_agreement({"worker 1": same, "worker 2": dict(same)})
    other = same | {"kv_pool": 512, "kv_policy": "scored"}
    with pytest.raises(MachineError, match="1 and worker 3 differ in kv_pool: 4096 and 512; kv_policy: none and sco"):
        check_agreement({"worker 1": same, "worker 2": same, "worker 3": other})


@needs_ray
def test_a_note_names_the_machine_whose_ram_is_overplanned():
    from laguna_cli.batch.replicas import memory_notes

    worker = SimpleNamespace(setup={"plan": SimpleNamespace(host_bytes=4 * 2**30)}, free_ram=10 * 2**30)
    [note] = memory_notes(["a", "b", "a", "b", "b"], [worker] * 5)
    assert "3 workers on b may use 12.0 GiB" in note


def test_without_ray_the_error_names_the_install_command(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    result = run([{"prompt": "a"}], "--replicas", 2)
    assert result.status == 3 and "pip install 'ray" in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ray", "auto"], "Add --replicas N"),
        (["--replicas", 0], "--replicas"),
        (["--replicas", 2, "--ray", "local"], "HOST:PORT"),
        (["--replicas", 2, "--ray", ""], "HOST:PORT"),
        (["--replicas", 2, "--device", "cuda:1"], "CUDA_VISIBLE_DEVICES"),
        (["--replicas", 2, "--tp", 2], "cannot be used together"),
    ],
)
def test_wrong_flags_are_refused_before_ray_is_needed(run, monkeypatch, flags, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    result = run([{"prompt": "a"}], *flags)
    assert result.status == 2 and message in result.stderr
