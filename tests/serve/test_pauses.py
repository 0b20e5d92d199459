"""Work that would pause the streams is done while there are none, or not at all."""

import gc
from types import SimpleNamespace
from unittest.mock import Mock

from laguna_cli.serve import dispatch
from laguna_cli.serve.dispatch import Dispatcher, Job
from laguna_cli.serve.server import serve_during
from tests.support.engines import engine_for


def test_a_dispatcher_captures_only_after_a_quiet_spell(monkeypatch):
    capture = Mock()
    dispatcher = Dispatcher(SimpleNamespace(submit=lambda request: 0, step=list), capture=capture)
    monkeypatch.setattr(dispatch, "CAPTURE_AFTER", 3600)
    dispatcher.turn()
    assert capture.call_count == 0
    monkeypatch.setattr(dispatch, "CAPTURE_AFTER", 0)
    dispatcher.turn()
    assert capture.call_count == 1
    dispatcher.submit(Job(None, print))
    dispatcher.turn()
    assert capture.call_count == 1


def test_the_collector_does_not_walk_what_was_loaded_before_serving(tiny):
    engine = engine_for(tiny)

    def is_walked(address=None):
        return any(each is engine for each in gc.get_objects())

    assert not serve_during(engine, is_walked)
    assert is_walked()
