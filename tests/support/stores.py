"""What must always be true of a KV store."""

from collections import Counter

from laguna_core.kv.layout import pages_for


def assert_owned(store, contexts):
    """Every lane, frame and archive entry is free or belongs to these contexts, and only entries are shared."""
    space, seated = store.space, [context for context in contexts if context.lane is not None]
    assert sorted(context.lane for context in seated) == sorted(space.taken_lanes)
    frames = [frame for context in contexts for frame in context.frames]
    assert sorted([*frames, *space.free_frames, *space.frames_under(space.taken_lanes)]) == list(range(len(store.pool)))
    owners = Counter(entry for context in contexts for entry in context.entries)
    assert owners == space.entry_owners
    assert sorted([*owners, *space.free_entries]) == list(range(len(store.archive.view.addresses)))
    for context in contexts:
        assert all(owners[entry] == 1 for entry in context.entries[context.archived :])
        assert context.lane is not None or not context.frames


def assert_tables(store, context):
    """Each head lists the context's frames once, and its pages in order, ending with the newest."""
    count = len(context.frames)
    tables, held = store.tables[context.lane, ..., :count], store.held[context.lane, ..., :count]
    assert (tables.sort().values == store.integers(sorted(context.frames))).all()
    assert (held >= 0).all() and (held.diff() > 0).all()
    if context.length:
        newest = pages_for(context.length) - 1
        assert (held[..., newest - context.dropped] == newest).all()
    assert store.archive.view.table[context.lane, : len(context.entries)].tolist() == context.entries


def resident_pages(store, context):
    """[full layers, kv heads, pages]."""
    return store.held[context.lane, ..., : pages_for(context.length) - context.dropped].clone()
