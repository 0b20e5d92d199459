"""Looks into the KV store."""

from laguna_core.engine import instruments
from laguna_core.kv.layout import pages_for


def assert_empty(store):
    """Nothing is taken: no slot, and no page in any place."""
    store.check()
    assert not store.tables.running
    assert not list(store.snapshots)


def drop_snapshots(store):
    for snapshot in store.snapshots:
        store.snapshots.drop(snapshot)


def assert_tables(storage, table):
    """Each head lists the table's physical pages once, and its logical pages in order, ending with the newest."""
    count = len(table.pages)
    physical = storage.tables[table.slot, ..., :count]
    assert (physical.sort().values == physical.new_tensor(sorted(table.pages))).all()
    if table.length and storage.layout.pages_out:
        held = storage.held[table.slot, ..., :count]
        newest = pages_for(table.length) - 1
        assert (held >= 0).all()
        assert (held.diff() > 0).all()
        assert (held[..., newest - table.pool.dropped] == newest).all()
    archive = table.pool.archive
    assert storage.archive.pages.table[table.slot, : len(archive)].tolist() == archive


def resident_pages(storage, table):
    """[full layers, kv heads, pages]."""
    return storage.held[table.slot, ..., : pages_for(table.length) - table.pool.dropped].clone()


def pages_left(engine, context):
    """The resident pages with which the context's last turn ended."""
    with instruments.opened(engine, context) as table:
        assert_tables(engine.runner.storage, table)
        return resident_pages(engine.runner.storage, table).tolist()


def running_table(engine):
    (table,) = engine.store.tables.running
    return table
