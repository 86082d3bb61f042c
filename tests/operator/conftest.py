import time

import pytest
from fakecluster import FakeCluster

from tailcut.operator.cluster import signals


@pytest.fixture
def empty(monkeypatch):
    """A fake cluster with nothing in it."""
    cluster = FakeCluster(gpus=9)
    monkeypatch.setattr(time, "monotonic", lambda: cluster.now)
    monkeypatch.setattr(time, "time", lambda: cluster.now)
    monkeypatch.setattr(signals, "_report", cluster.report)
    monkeypatch.setattr(signals, "_keys_problem_at", cluster.keys_problem_at)
    return cluster
