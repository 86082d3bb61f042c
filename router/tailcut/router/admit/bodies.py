"""The memory that requests' bodies may take, over both APIs. No one caller can use it all up."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from tailcut.core.endings import Ending, RequestError
from tailcut.core.files.keys import Key
from tailcut.router.admit.access import Access

MAX_BYTES = 1 << 30
COUNTED_FROM_BYTES = 64 << 10
"""Smaller ones are never refused for memory. The limits on connections and on the queue bound them."""
_MOST_SHARE = 0.75
"""For one tenant, and for all keys below the highest priority together."""
_MOST_FOR_ONE_OF_SEVERAL = 0.5
"""For one service, so that its queue leaves room for the others'."""
_MOST_FOR_FLEX = 0.25
"""Flex requests may wait for an hour, so they must leave room for standard ones under every other limit."""


class Bodies:
    """Those in progress."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._by_tenant: Counter[str] = Counter()
        self._read: Counter[tuple[str, str]] = Counter()
        self.total = 0

    def charge(self, key: Key | None, size: int) -> None:
        """Raises, and charges nothing, if there is no room. A negative size gives room back."""
        if size > 0:
            self._check(key, size)
        self.total += size
        if key:
            self._by_tenant[key.tenant] += size

    def _check(self, key: Key | None, size: int) -> None:
        share = int(_MOST_SHARE * MAX_BYTES)
        most = share if key and key.highest_priority > self._access.highest_priority else MAX_BYTES
        if self.total + size > most:
            message = f"the bodies in progress are over the limit of {most} bytes"
        elif key and self._by_tenant[key.tenant] + size > share:
            message = f"this tenant's bodies in progress are over the limit of {share} bytes"
        else:
            return
        raise RequestError(Ending.QUEUE_FULL, message, retry_after_s=1)

    @contextlib.contextmanager
    def held_for(self, size: int, *, service: str | None, is_flex: bool) -> Iterator[None]:
        """Counts a body against the limits that are known only once it has been read.

        `service` is None where the router has only one.
        """
        shares = {("flex work's", ""): _MOST_FOR_FLEX} if is_flex else {}
        if service is not None:
            shares["this model's", service] = _MOST_FOR_ONE_OF_SEVERAL
        size = size if size > COUNTED_FROM_BYTES else 0
        for (whose, name), share in shares.items():
            if size and self._read[whose, name] + size > (most := int(share * MAX_BYTES)):
                message = f"{whose} bodies in progress are over the limit of {most} bytes"
                raise RequestError(Ending.QUEUE_FULL, message, retry_after_s=1)
        self._read.update(dict.fromkeys(shares, size))
        try:
            yield
        finally:
            self._read.subtract(dict.fromkeys(shares, size))
