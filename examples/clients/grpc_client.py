"""Start `tailcut up`, then run: python examples/clients/grpc_client.py [ADDRESS]"""

import asyncio
import sys

from tailcut.client import AsyncClient, Client

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051"

with Client(address, timeout_s=120) as client:
    for piece in client.stream("Why is the sky blue?", max_tokens=60):
        print(piece.text, end="", flush=True)
    print(f"\n[pool {piece.pool}, {piece.completion_tokens} tokens]")


async def several_at_once() -> None:
    async with AsyncClient(address) as client:
        asked = (client.complete(f"Name a {thing}.", max_tokens=20) for thing in ("bird", "river"))
        for reply in await asyncio.gather(*asked):
            print(reply.text)


asyncio.run(several_at_once())
