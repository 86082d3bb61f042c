"""A typed client of the gRPC API, sync and async.

A call is retried, with backoff, only while none of its answer has arrived, and only where the router
was full or could not be reached.
"""

from tailcut.client._calls import AsyncClient, Client
from tailcut.client._messages import Error, Options, Reply

__all__ = ["AsyncClient", "Client", "Error", "Options", "Reply"]
