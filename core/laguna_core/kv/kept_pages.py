"""The pages that the prefix cache keeps: on the device while there is room, and else in host memory. Integers only."""

from dataclasses import dataclass

from laguna_core.kv import commands as do
from laguna_core.kv.allocator import Allocator
from laguna_core.kv.manager import KVManager


@dataclass(eq=False)
class Kept:
    """A page that is never written again. It is on the device, on the host, or on both."""

    page: int | None = None
    host: int | None = None
    prefixes: int = 0  # that hold it
    used: int = 0  # the cache's clock


class KeptPages:
    def __init__(self, kv: KVManager, host_pages: int, cheap_pages: int) -> None:
        self.on_device: dict[int, Kept] = {}
        self.host = Allocator(host_pages)
        self.cheap = cheap_pages  # past these, a page that nobody uses would keep experts off the device
        self._kv = kv

    def has_room(self, count: int) -> bool:
        return len(self._kv.pages.owners) + count <= self.cheap

    def share(self, page: int) -> Kept:
        """Keeps a context's page, which must not be written again."""
        if page not in self.on_device:
            self.on_device[page] = Kept(*self._kv.pages.share([page]))
        return self.on_device[page]

    def copy(self, pages: list[int]) -> list[Kept]:
        """Keeps copies of pages: on the device if it has room, or else on the host, which then must."""
        if not self.has_room(len(pages)):
            copies = [Kept(host=host) for host in self.host.take(len(pages))]
            self._kv.queue(do.Offload(tuple(pages), _hosts(copies)))
            return copies
        copies = [Kept(page) for page in self._kv.take_pages(len(pages))]
        self.on_device |= zip(_pages(copies), copies, strict=True)
        self._kv.queue(do.CopyPages(tuple(pages), _pages(copies)))
        return copies

    def copy_into(self, kept: list[Kept], pages: list[int]) -> None:
        near = {page: each for each, page in zip(kept, pages, strict=False) if each.page is not None}
        far = {page: each for each, page in zip(kept, pages, strict=False) if each.page is None}
        if near:
            self._kv.queue(do.CopyPages(_pages([*near.values()]), tuple(near)))
        if far:
            self._kv.queue(do.Reload(tuple(far), _hosts([*far.values()])))

    def bring(self, kept: list[Kept]) -> list[int]:
        """Their pages on the device, which must have room for those that are on the host alone."""
        far = [each for each in kept if each.page is None]
        pages = self._kv.take_pages(len(far))
        self.copy_into(far, pages)
        for each, page in zip(far, pages, strict=True):
            each.page, self.on_device[page] = page, each
        return list(_pages(kept))

    def back_up(self, kept: list[Kept]) -> None:
        """Copies to the host those that it lacks. It must have room for them."""
        if new := [each for each in kept if each.host is None]:
            for each, host in zip(new, self.host.take(len(new)), strict=True):
                each.host = host
            self._kv.queue(do.Offload(_pages(new), _hosts(new)))

    def offload(self, kept: list[Kept]) -> None:
        """Gives up their pages on the device, after `back_up`."""
        self.back_up(kept)
        self._leave_device(kept)

    def release(self, kept: list[Kept]) -> None:
        """One prefix no longer holds them."""
        for each in kept:
            each.prefixes -= 1
        unused = [each for each in kept if not each.prefixes]
        self.host.release(_hosts(unused))
        self._leave_device(unused)

    def _leave_device(self, kept: list[Kept]) -> None:
        self._kv.pages.release(_pages(kept))
        for each in kept:
            if each.page is not None:
                del self.on_device[each.page]
                each.page = None


def _pages(kept: list[Kept]) -> tuple[int, ...]:
    return tuple(each.page for each in kept if each.page is not None)


def _hosts(kept: list[Kept]) -> tuple[int, ...]:
    return tuple(each.host for each in kept if each.host is not None)
