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


class Bodies:
    """Those in progress."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._by_tenant: Counter[str] = Counter()
        self._by_service: Counter[str] = Counter()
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
    def held_for(self, service: str, size: int) -> Iterator[None]:
        """For a router of several services. A body's service is known only once the body has been read."""
        size, most = size * (size > COUNTED_FROM_BYTES), int(_MOST_FOR_ONE_OF_SEVERAL * MAX_BYTES)
        if self._by_service[service] + size > most:
            message = f"this model's bodies in progress are over the limit of {most} bytes"
            raise RequestError(Ending.QUEUE_FULL, message, retry_after_s=1)
        self._by_service[service] += size
        try:
            yield
        finally:
            self._by_service[service] -= size
