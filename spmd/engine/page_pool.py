"""The pages of one cache group: their reference counts, and the prefix cache over them."""

from collections import OrderedDict


class PagePool:
    """A page that nobody holds stays in the prefix cache until it is allocated again."""

    def __init__(self, pages: range) -> None:
        self.size = len(pages)
        self._references: dict[int, int] = {}
        self._pages: dict[bytes, int] = {}  # by hash
        self._hashes: dict[int, bytes] = {}  # by page
        self._retained: set[int] = set()
        # Free pages are in one of these three, and are allocated from them in this order.
        self._blank = list(reversed(pages))  # those used before are on top
        self._expendable: dict[int, None] = {}  # newest first, which spares the start of a prompt
        self._lru: OrderedDict[int, None] = OrderedDict()  # the retained ones

    @property
    def available(self) -> int:
        return self.size - len(self._references)

    @property
    def has_spare(self) -> bool:
        """Whether a page can be allocated without evicting a retained one."""
        return bool(self._blank or self._expendable)

    def is_free(self, page: int) -> bool:
        return page not in self._references

    def is_retained(self, page: int) -> bool:
        return page in self._retained

    def find(self, page_hash: bytes) -> int | None:
        return self._pages.get(page_hash)

    def allocate(self) -> int:
        """Returns a free page, evicting it from the prefix cache if no blank one is left."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._expendable.popitem() if self._expendable else self._lru.popitem(False)
            self._unpublish(page)
        self._references[page] = 1
        return page

    def share(self, page: int) -> None:
        """Adds a reference to a page that `find` returned."""
        self._expendable.pop(page, None)
        self._lru.pop(page, None)
        self._references[page] = self._references.get(page, 0) + 1

    def publish(self, page: int, page_hash: bytes) -> None:
        """Enters a full page in the prefix cache, unless an equal page is there."""
        if page_hash not in self._pages:
            self._pages[page_hash], self._hashes[page] = page, page_hash

    def retain(self, page_hash: bytes) -> None:
        """Marks a published page as worth keeping: pages without the mark are evicted first."""
        page = self._pages[page_hash]
        self._retained.add(page)
        self._requeue(page)

    def demote(self, page_hash: bytes) -> None:
        """Takes back `retain`, if the page is still there."""
        if (page := self.find(page_hash)) is not None:
            self._retained.discard(page)
            self._requeue(page)

    def evict(self, page_hash: bytes) -> None:
        """Takes a page out of the prefix cache, unless it is in use."""
        page = self.find(page_hash)
        if page is not None and self.is_free(page):
            self.share(page)
            self._unpublish(page)
            self.release(page)

    def release(self, page: int) -> None:
        self._references[page] -= 1
        if self._references[page]:
            return
        del self._references[page]
        if page in self._retained:
            self._lru[page] = None
        elif page in self._hashes:
            self._expendable[page] = None
        else:
            self._blank.append(page)

    def _requeue(self, page: int) -> None:
        self.share(page)
        self.release(page)

    def _unpublish(self, page: int) -> None:
        del self._pages[self._hashes.pop(page)]
        self._retained.discard(page)
