"""A program that uses the public names for sharing one engine between callers."""

from laguna_core.engine import Request
from laguna_core.events import Finished
from laguna_core.load import load, prepare
from laguna_core.settings import Sampling, Settings


def main(model):
    """Gives the priorities of two requests in the order that they finished, when the batch's was submitted first."""
    setup = prepare(Settings(model=model, drafter="none", device="cpu"))
    engine = load(setup)
    prompt = setup.codec.prompt([{"role": "user", "content": "Hi"}], think=False)
    sampling = Sampling(max_tokens=4, ignore_eos=True)
    priorities = {}
    for priority, client in (("batch", "nightly"), ("interactive", "editor")):
        request = Request(prompt, sampling, cache_salt=client, priority=priority, client=client)
        priorities[engine.submit(request)] = priority
    finished = []
    while engine.busy:
        finished += [priorities[event.request] for event in engine.step() if isinstance(event, Finished)]
    return finished
