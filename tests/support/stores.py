"""What must always be true of a KV storage."""

from collections import Counter

from laguna_core.kv.layout import pages_for


def assert_owned(storage, contexts):
    """Every lane, frame and archive entry is free or belongs to these contexts, and only entries are shared."""
    space, seated = storage.space, [context for context in contexts if context.slot is not None]
    assert sorted(context.slot for context in seated) == sorted(space.taken_lanes)
    frames = [frame for context in contexts for frame in context.frames]
    assert sorted([*frames, *space.free_frames, *space.frames_under(space.taken_lanes)]) == list(
        range(len(storage.pool))
    )
    owners = Counter(entry for context in contexts for entry in context.entries)
    assert owners == space.entry_owners
    assert sorted([*owners, *space.free_entries]) == list(range(len(storage.archive.view.addresses)))
    for context in contexts:
        assert all(owners[entry] == 1 for entry in context.entries[context.archived :])
        assert context.slot is not None or not context.frames


def assert_tables(storage, context):
    """Each head lists the context's frames once, and its pages in order, ending with the newest."""
    count = len(context.frames)
    tables, held = storage.tables[context.slot, ..., :count], storage.held[context.slot, ..., :count]
    assert (tables.sort().values == storage.integers(sorted(context.frames))).all()
    assert (held >= 0).all() and (held.diff() > 0).all()
    if context.length:
        newest = pages_for(context.length) - 1
        assert (held[..., newest - context.dropped] == newest).all()
    assert storage.archive.view.table[context.slot, : len(context.entries)].tolist() == context.entries


def resident_pages(storage, context):
    """[full layers, kv heads, pages]."""
    return storage.held[context.slot, ..., : pages_for(context.length) - context.dropped].clone()
