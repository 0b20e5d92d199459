"""What must always be true of the KV cache."""

from collections import Counter

from laguna_core.kv.layout import pages_for


def assert_owned(kv, contexts):
    """Every slot, page, host page and copy is free or belongs to these contexts, and only the last two are shared."""
    allocator, on_device = kv.allocator, [context for context in contexts if context.slot is not None]
    assert sorted(context.slot for context in on_device) == sorted(allocator.taken_slots)
    pages = [page for context in contexts for page in context.pages]
    pages += [*allocator.free_pages, *allocator.pages_under(allocator.taken_slots)]
    assert sorted(pages) == list(range(allocator.page_count))
    owners = Counter(page for context in contexts for page in context.host_pages)
    assert owners == allocator.host.owners
    assert sorted([*owners, *allocator.host.free]) == list(range(allocator.host.count))
    held = [each for context in contexts for each in (context.swapped, *context.checkpoints) if each]
    assert Counter(each.copy for each in held) == kv.copies
    for context in contexts:
        assert all(owners[page] == 1 for page in context.host_pages[context.on_host :])
        assert context.slot is not None or not context.pages


def assert_tables(storage, context):
    """Each head lists the context's physical pages once, and its logical pages in order, ending with the newest."""
    count = len(context.pages)
    tables, held = storage.tables[context.slot, ..., :count], storage.held[context.slot, ..., :count]
    assert (tables.sort().values == tables.new_tensor(sorted(context.pages))).all()
    assert (held >= 0).all() and (held.diff() > 0).all()
    if context.length:
        newest = pages_for(context.length) - 1
        assert (held[..., newest - context.dropped] == newest).all()
    assert storage.host.pages.table[context.slot, : len(context.host_pages)].tolist() == context.host_pages


def resident_pages(storage, context):
    """[full layers, kv heads, pages]."""
    return storage.held[context.slot, ..., : pages_for(context.length) - context.dropped].clone()
