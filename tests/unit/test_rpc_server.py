import threading
import time
from collections import deque

from raybootstrap.onhost.rpc import server


class SlowToCount(deque):
    """Lets the other thread in, between the counting of the notes and their taking."""

    def __len__(self):
        size = super().__len__()
        time.sleep(0.05)
        return size


def test_of_two_calls_that_end_together_one_gets_the_notes(monkeypatch):
    monkeypatch.setattr(server, "_ignored", SlowToCount(["a note"]))
    request, replies = {"module": "raybootstrap.onhost.jobs.artifacts", "function": "clock", "arguments": {}}, []
    threads = [threading.Thread(target=lambda: replies.append(server.answer(None, request))) for _ in range(2)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert sorted(reply["ignored"] for reply in replies) == [[], ["a note"]]
