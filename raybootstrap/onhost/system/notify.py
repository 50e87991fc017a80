"""Runs the user's `--notify` line, with one JSON object on its input."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Callable, Mapping, Sequence

from raybootstrap.core.cluster.messages import NotifyEvent
from raybootstrap.onhost.system import timeouts

SECONDS = 30


class Notifier:
    def __init__(
        self, line: str | None, cluster: str, folder: Path, env: Mapping[str, str], complain: Callable[[str], None]
    ) -> None:
        self._line, self._cluster, self._folder, self._env, self._complain = line, cluster, folder, dict(env), complain
        self._running: list[timeouts.Task[bool]] = []

    def tell(self, event: NotifyEvent, text: str, job: str | None = None, hosts: Sequence[str] = ()) -> None:
        """Returns at once."""
        if line := self._line:
            text = " ".join(f"{self._cluster}: {text}".split())
            news = {"text": text, "event": event, "cluster": self._cluster, "job": job, "hosts": list(hosts)}
            self._running = [task for task in self._running if not task.wait(0)]
            earlier = self._running[-1:]
            self._running.append(timeouts.Task(lambda: self._run(line, {**news, "time": time.time()}, earlier)))

    def wait(self) -> None:
        for task in self._running:
            task.wait(2 * SECONDS)

    def _run(self, line: str, news: dict[str, object], earlier: list[timeouts.Task[bool]]) -> bool:
        # So that news arrives in order, unless the line is slow.
        for task in earlier:
            task.wait(3)
        text = json.dumps(news) + "\n"
        outcome = timeouts.run(["/bin/sh", "-c", line], self._env, SECONDS, text, merged=True, cwd=self._folder)
        if outcome["status"] != 0:
            what = f"was killed after {SECONDS} s" if outcome["status"] is None else f"exited with {outcome['status']}"
            said = (outcome["stdout"] + outcome["stderr"]).strip().rpartition("\n")[2][:300]
            self._complain(f"--notify {what}, for the event `{news['event']}`{': ' if said else ''}{said}")
        return True
