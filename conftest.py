import contextlib
import os

import pytest
import uvloop
from hypothesis import HealthCheck, settings
from stack import Stack

os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def stack():
    async with contextlib.AsyncExitStack() as exits:
        yield Stack(exits)
