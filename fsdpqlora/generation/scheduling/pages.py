"""Hands out the KV cache's pages. Sequences with a common prefix share its pages, which outlive them for a while."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterator

from fsdpqlora.generation.step import PAGE_TOKENS

MAX_IDLE_PAGES = 1024  # with more, a new page replaces an idle one instead of growing the cache


def page_keys(tokens: list[int], first: int, stop: int, earlier: bytes) -> Iterator[bytes]:
    """Yields a hash of all tokens up to the end of each page. `earlier` is the key of the page before `first`."""
    for page in range(first, stop):
        own = array("q", tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS])
        earlier = hashlib.blake2b(earlier + own.tobytes(), digest_size=16).digest()
        yield earlier


class PageTable:
    def __init__(self, pages: int) -> None:
        self._pages = pages
        self._used = 0  # the pages from this one on have never been handed out, and have no memory yet
        self._reserved = 0
        self._free: list[int] = []
        self._idle: dict[int, None] = {}  # pages with a key and no user, from the least recently used
        self._users = Counter[int]()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    def find(self, keys: list[bytes]) -> list[int]:
        """Returns the pages of the longest prefix that is in the cache."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def claim(self, found: list[int], more: int) -> bool:
        """Uses the `found` pages and reserves `more` for `take`. Returns False, and does neither, without the room."""
        needed = more + sum(page not in self._users for page in found)
        if len(self._users) + self._reserved + needed > self._pages:
            return False
        self._reserved += more
        self._users.update(found)
        for page in found:
            self._idle.pop(page, None)
        return True

    def take(self) -> int:
        """Returns one of the reserved pages."""
        if self._free:
            page = self._free.pop()
        elif self._used < self._pages and len(self._idle) < MAX_IDLE_PAGES:
            page = self._used
            self._used += 1
        else:
            page = next(iter(self._idle))
            del self._idle[page], self._page_of[self._key_of.pop(page)]
        self._reserved -= 1
        self._users[page] = 1
        return page

    def share(self, page: int, key: bytes) -> None:
        """Lets other sequences find a full page."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def forget(self, pages: list[int]) -> None:
        """Keeps later sequences from finding pages that are in use."""
        for page in self._key_of.keys() & pages:
            del self._page_of[self._key_of.pop(page)]

    def release(self, pages: list[int], reserved: int) -> None:
        self._reserved -= reserved
        for page in reversed(pages):  # a text's end is then replaced before its start
            self._users[page] -= 1
            if self._users[page]:
                continue
            del self._users[page]
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._free.append(page)
