"""Looks into the KV store."""

import torch

from laguna_core.engine import instruments
from laguna_kernels.layout import Chunk
from laguna_kernels.reference.records import read_paged


def assert_empty(store):
    """Nothing is taken: no slot, and no page in any place."""
    store.check()
    assert not store.tables.running
    assert not list(store.snapshots)


def drop_snapshots(store):
    for snapshot in store.snapshots:
        store.snapshots.drop(snapshot)


def assert_tables(storage, table):
    """The device's tables are the host's."""
    assert storage.tables[table.slot, : len(table.pages)].tolist() == table.pages
    archive = table.pool.archive
    assert storage.archive.pages.table[table.slot, : len(archive)].tolist() == archive


def keys_and_values(storage, table):
    """[full layers, kv heads, 2, positions, dim], from the pool and the archive."""
    view = table.view()
    whole = Chunk(view.slot, 0, view.length, view.shift)
    return torch.stack([read_paged(cache, whole, storage.layout.shape.head_dim) for cache in storage.full_caches])


def kv_left(engine, context):
    """The keys and values with which the context's last turn ended."""
    with instruments.opened(engine, context) as table:
        engine.runner.wait()
        assert_tables(engine.runner.storage, table)
        return keys_and_values(engine.runner.storage, table)


def running_table(engine):
    (table,) = engine.store.tables.running
    return table
