"""Work that would pause the streams is done while there are none, or not at all."""

import gc

from laguna_cli.serve.server import serve_during
from tests.support.engines import engine_for


def test_the_collector_does_not_walk_what_was_loaded_before_serving(tiny):
    engine = engine_for(tiny)

    def is_walked(address=None):
        return any(each is engine for each in gc.get_objects())

    assert not serve_during(engine, is_walked)
    assert is_walked()
