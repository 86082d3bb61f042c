"""vLLM, Ray and browsers call outside addresses when they can, so their tests run where there is only
loopback."""

import socket

import pytest


def require():
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
        pytest.exit("run this with its make target, which gives it a network of its own", 2)
