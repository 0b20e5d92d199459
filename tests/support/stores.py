"""What must always be true of the KV cache."""

from collections import Counter

from laguna_core.kv.layout import pages_for


def assert_owned(kv, contexts, cache=None):
    """Every slot, page, host page and copy is free or belongs to these contexts or the prefix cache."""
    prefixes = cache.prefixes if cache else []
    contexts = [*contexts, *(each.paged for each in prefixes if each.paged)]
    kept = Counter(page for each in prefixes for page in (*each.pages, *each.window_pages))
    if cache:
        assert all(each.prefixes == count and (each.page, each.host) != (None, None) for each, count in kept.items())
        assert cache.kept.on_device == {each.page: each for each in kept if each.page is not None}
        assert cache.kept.host.owners == Counter(each.host for each in kept if each.host is not None)
    pages = [page for context in contexts for page in (*context.pages, *context.window_pages)]
    for allocator, taken in (
        (kv.slots, [context.slot for context in contexts if context.slot is not None]),
        (kv.pages, pages + [each.page for each in kept if each.page is not None]),
        (kv.host_pages, [page for context in contexts for page in context.host_pages]),
    ):
        assert Counter(taken) == allocator.owners and allocator.free == allocator.count - len(allocator.owners)
        assert allocator.extent == max(taken, default=-1) + 1
    assert set(kv.slots.owners.values()) <= {1}
    owners = kv.host_pages.owners
    held = [each for context in contexts for each in (context.swapped, *context.checkpoints) if each]
    assert Counter(each.copy for each in held) == kv.copies
    for context in contexts:
        assert all(owners[page] == 1 for page in context.host_pages[context.on_host :])
        sealed = 0 if context.shuffled or context.rewinds else context.length // 64
        assert all(kv.pages.owners[page] == 1 for page in (*context.pages[sealed:], *context.window_pages))
        assert context.slot is not None or not context.pages


def assert_tables(storage, context):
    """Each head lists the context's physical pages once, and its logical pages in order, ending with the newest."""
    count = len(context.pages)
    tables, held = storage.tables[context.slot, ..., :count], storage.held[context.slot, ..., :count]
    assert (tables.sort().values == tables.new_tensor(sorted(context.pages))).all()
    if context.length and storage.layout.pages_out:
        assert (held >= 0).all() and (held.diff() > 0).all()
        newest = pages_for(context.length) - 1
        assert (held[..., newest - context.dropped] == newest).all()
    assert storage.host.pages.table[context.slot, : len(context.host_pages)].tolist() == context.host_pages


def resident_pages(storage, context):
    """[full layers, kv heads, pages]."""
    return storage.held[context.slot, ..., : pages_for(context.length) - context.dropped].clone()
