"""Steered cycles' graphs are captured while the engine is idle, and no reply has to capture one."""

from types import SimpleNamespace

from laguna_core.platform.graphs import Graphs
from tests.support.engines import engine_for, random_tokens, request, run_all


class KeptWork(Graphs):
    """Like a graph, it replays the work that it was given first, and does none of it until then."""

    def __init__(self):
        self._graphs = {}
        self.replays = 0

    def _capture(self, work):
        def replay():
            self.replays += 1
            work()

        return SimpleNamespace(replay=replay)


def test_steered_replies_need_no_capture_once_the_engine_has_been_idle(tiny, drafter):
    asked = [request(random_tokens(20, row), 6 + 4 * row, temperature=1.0, logprobs=1) for row in range(3)]
    engine = engine_for(tiny, drafter=drafter, concurrency=4)
    expected = [reply.token_ids for reply in run_all(engine, asked)]
    graphs = engine.runner.graphs = KeptWork()
    engine.runner.packer.rooms = []

    engine.submit(request(random_tokens(9), 1))
    assert engine.capture_behind()
    assert not graphs, "nothing is captured while a request is open"
    run_all(engine, [])
    while engine.capture_behind():
        pass
    assert graphs.replays == 0

    captured = len(graphs)
    for width in (None, 1, 3, 15):
        engine.tune(draft_tokens=width)
        assert [reply.token_ids for reply in run_all(engine, asked)] == expected
    assert graphs.replays > 0
    assert len(graphs) == captured
