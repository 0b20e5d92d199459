"""`laguna doctor` through the executable, with no network and no model."""

import json

import pytest


@pytest.fixture
def doctor(user):
    user.env |= {"HF_HUB_CACHE": str(user.folder / "hub"), "HF_HUB_OFFLINE": "1"}

    def run(*arguments):
        done = user.run("doctor", "--json", *arguments)
        report = json.loads(done.stdout)
        checks = {check["name"]: check for check in report["checks"]}
        assert all(set(check) == {"name", "status", "detail", "fix"} for check in checks.values())
        assert all(check["fix"] for check in checks.values() if check["status"] in ("warn", "fail"))
        assert done.returncode == (3 if any(check["status"] == "fail" for check in checks.values()) else 0)
        return checks, report["plan"]

    return run


def test_it_plans_for_a_card_that_is_not_there(user, doctor):
    user.env["CUDA_VISIBLE_DEVICES"] = ""
    checks, plan = doctor("--vram", "24GiB")
    assert (plan["model"], plan["fits"], plan["weights"], plan["max_context"]) == ("xs", True, "balanced", 262_144)
    assert sum(plan["parts"].values()) == plan["vram_bytes"] <= 24 * 2**30
    assert {"kv_bits", "kv_pool_tokens", "host_bytes"} <= set(plan)
    assert checks["triton"]["status"] == "skip" and "laguna pull xs" in checks["model files"]["fix"]


def test_the_report_shows_the_parts_and_what_would_fit(user):
    done = user.run("doctor", "--model", "xs", "--weights", "shipped", "--vram", "22GiB")
    assert done.returncode == 3 and "\x1b" not in done.stdout
    assert all(words in done.stdout for words in ("xs does not fit", "--weights", "GPU memory for xs", "total"))


@pytest.mark.parametrize(
    ("source", "detail"),
    [
        ("raise OSError('libcudart.so.13 is missing')", "libcudart.so.13"),
        ("import os; os.kill(os.getpid(), 9)", "Killed"),
    ],
    ids=["raises", "crashes"],
)
def test_a_broken_torch_is_one_failed_check(user, doctor, source, detail):
    (user.folder / "torch.py").write_text(source)
    checks, plan = doctor()
    assert [name for name, check in checks.items() if check["status"] == "fail"] == ["torch"]
    assert detail in checks["torch"]["detail"] and "pip install" in checks["torch"]["fix"]
    assert (plan, checks["plan"]["status"], checks["host memory"]["status"]) == (None, "skip", "ok")


@pytest.mark.gpu
def test_a_gpu_compiles_and_runs_a_kernel(doctor):
    checks, plan = doctor("--model", "smol-135m")
    assert [checks[name]["status"] for name in ("driver", "gpu", "compiler", "pinned memory", "triton")] == ["ok"] * 5
    assert plan["fits"] and plan["vram_bytes"] > 0
