import asyncio
import threading
from unittest.mock import patch

from tokenmill.server.relay import Inbox, Relay
from tokenmill.types.request import Output


def test_a_step_for_many_requests_wakes_the_loop_once():
    async def step():
        relay, loop = Relay(), asyncio.get_running_loop()
        inboxes = [Inbox(relay) for _ in range(16)]
        with patch.object(loop, "call_soon_threadsafe", wraps=loop.call_soon_threadsafe) as wake:
            for number, inbox in enumerate(inboxes):
                inbox.post((0, Output(str(number))))
            assert wake.call_count == 1
        assert [await inbox.take() for inbox in inboxes] == [[(0, Output(str(number)))] for number in range(16)]

    asyncio.run(step())


def test_no_output_is_lost_or_reordered_between_threads():
    outputs = [(0, Output(str(number))) for number in range(20_000)] + [(0, Output(finish_reason="stop"))]

    async def receive():
        inbox, received = Inbox(Relay()), []
        threading.Thread(target=lambda: [inbox.post(output) for output in outputs]).start()
        while len(received) < len(outputs) // 2:
            received += await inbox.take()
        return received if received[-1][1].finish_reason else received + await inbox.take_all()

    assert asyncio.run(receive()) == outputs
