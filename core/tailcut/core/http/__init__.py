"""HTTP/1.1 on bare asyncio protocols, parsed by llhttp.

A framework costs about twice as much for each streamed chunk, and chunks are the router's whole load.

Private: nothing in this package is a stable interface.
"""
