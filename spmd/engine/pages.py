"""The pages of the KV cache: who holds each, and which can be used again for the same prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence


def page_key(before: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and by all that came before them."""
    return hashlib.blake2b(before + array("I", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._blank = list(reversed(range(size)))  # those used before are on top
        self._kept: OrderedDict[int, None] = OrderedDict()  # the longest unused comes first
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def allocate(self) -> int:
        """A blank page if there is one, or else the cached page that has been unused longest."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._kept.popitem(last=False)
            del self._pages[self._keys.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, key: bytes) -> int | None:
        """Takes a hold of the page with this key, if there is one."""
        if (page := self._pages.get(key)) is not None:
            self._kept.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        """Of one sequence. Later pages will go first, as they are no use without earlier ones."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._keys:
                    self._kept[page] = None
                else:
                    self._blank.append(page)
