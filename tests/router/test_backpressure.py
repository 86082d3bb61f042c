import asyncio
from unittest import mock

from tailcut.router.relay.backpressure import Backpressure


async def test_pauses_add_up_to_the_limit_and_a_continuation_begins_paused():
    backpressure, first, second = Backpressure(limit_s=60), mock.Mock(), mock.Mock()
    backpressure.over_limit = mock.Mock()
    backpressure.follow(first)
    with mock.patch("time.monotonic", side_effect=[0, 45, 50]):
        for paused in (True, False, True):
            backpressure.set_paused(paused)
    _, timer = backpressure._pause
    assert round(timer.when() - asyncio.get_running_loop().time()) == 15
    backpressure.follow(second)
    backpressure.reapply()
    backpressure.close()
    assert [call[0] for call in first.method_calls] == ["pause", "resume", "pause"]
    assert [call[0] for call in second.method_calls] == ["pause", "resume"]
