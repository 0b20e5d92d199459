"""Real prompts through `laguna run`, with SmolLM2's real weights on the Triton kernels."""

import inspect
import json
import os
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from laguna_core.checkpoint.download import fetch_weights, locate

pytestmark = [pytest.mark.gpu, pytest.mark.hub]

ROOT = Path(__file__).resolve().parents[2]
DEVICE = "cuda"
BACKEND = "triton"
CODE = (
    "def mean(values):\n    total = 0\n    for value in values:\n        total += value\n    return total / len(values)"
)
GREEDY = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    f"Repeat this code exactly:\n\n```python\n{CODE}\n```",
    f"Rename total to running_sum in this code:\n\n```python\n{CODE}\n```",
    "Explain in two sentences why the sky is blue.",
    "Translate into French: The café opens at 9:30, and a coffee costs 3 €.",
    f"{inspect.getsource(textwrap.TextWrapper)[:5000]}\n\nWhat is this class for?",
]
ROWS = [
    *({"prompt": prompt, "temperature": 0} for prompt in GREEDY),
    {"prompt": "Tell a story about a lighthouse.", "temperature": 1, "seed": 7},
    {"prompt": "Is Paris in France or in Spain?", "temperature": 0, "guided_choice": ["Spain", "France"]},
]
WAYS = {
    "plain": ["--concurrency", "1", "--drafter", "none"],
    "drafted": ["--concurrency", "1", "--drafter", "ngram", "--draft-tokens", "7"],
    "batched": ["--concurrency", "8", "--drafter", "ngram"],
}


@pytest.fixture(scope="module")
def weights():
    return fetch_weights(locate("smol-135m"))


@pytest.fixture(scope="module")
def results(weights, tmp_path_factory):
    """The results of each way. The runs share the card, so each is given a part of its memory."""
    folder = tmp_path_factory.mktemp("smollm")
    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    paths = [str(ROOT / part) for part in (".", "core", "kernels")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*paths, *filter(None, sys.path)])}
    command = [sys.executable, "-m", "laguna_cli", "run", str(rows), "--model", "smol-135m", "--device", DEVICE]
    command += ["--max-context", "2048", "--max-tokens", "96", "--token-ids", "--no-server"]
    if DEVICE != "cpu":
        command += ["--vram", "3GiB"]
    with ExitStack() as stack:
        processes = {}
        for way, flags in WAYS.items():
            output = ["-o", str(folder / f"{way}.jsonl")]
            processes[way] = stack.enter_context(subprocess.Popen([*command, *flags, *output], env=environment))
            stack.callback(processes[way].kill)
        assert {way: process.wait() for way, process in processes.items()} == dict.fromkeys(WAYS, 0)
    return {way: [json.loads(line) for line in (folder / f"{way}.jsonl").read_text().splitlines()] for way in WAYS}


def test_the_kernels_give_real_answers(results):
    plain = results["plain"]
    assert {result["laguna"]["settings"]["backend"] for way in WAYS for result in results[way]} == {BACKEND}
    assert "Paris" in plain[0]["text"]


@pytest.mark.parametrize("way", ["drafted", "batched"])
def test_drafts_and_company_change_no_token(results, way):
    assert [result["token_ids"] for result in results[way]] == [result["token_ids"] for result in results["plain"]]


def test_drafts_were_accepted(results):
    assert max(result["stats"]["tokens_per_pass"] for result in results["plain"]) == 1
    assert max(result["stats"]["tokens_per_pass"] for result in results["drafted"]) > 2


def test_the_tokens_are_those_that_transformers_chooses_in_float32(results, weights):
    """transformers reads our reply, so that one near-tie in bf16 does not send the two different ways."""
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(weights)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32).requires_grad_(False)
    shortfalls = []
    for prompt, result in zip(GREEDY, results["plain"], strict=False):
        messages = [{"role": "user", "content": prompt}]
        asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
        assert result["usage"]["prompt_tokens"] == len(asked)
        reply = result["token_ids"]
        logits = oracle(torch.tensor([asked + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
        shortfalls += (logits.max(dim=1).values - logits[range(len(reply)), reply]).tolist()
    same = shortfalls.count(0)
    print(f"{same} of {len(shortfalls)} tokens are transformers' choice; the worst is {max(shortfalls):.3f} below it")
    assert len(shortfalls) > 200
    assert same >= 0.97 * len(shortfalls)
    assert max(shortfalls) < 0.75
