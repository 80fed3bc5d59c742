"""What the double records: a journal for tests, and each sandbox's log and watch stream."""

import asyncio
import json
import time
from pathlib import Path

from shoreguard.client._proto import openshell_pb2 as pb

# The supervisor sends its log twice a second.
LOG_DELAY = 0.4


def now_ms() -> int:
    return time.time_ns() // 1_000_000


class Events:
    """The records of one sandbox."""

    def __init__(self, journal: Path, name: str, sandbox_id: str) -> None:
        self.logs: list[pb.SandboxLogLine] = []
        self.watchers: set[asyncio.Queue[pb.SandboxStreamEvent | None]] = set()
        self._journal = journal
        self._name = name
        self._id = sandbox_id

    def record(self, event: str, **fields: object) -> None:
        entry = {"event": event, "sandbox": self._name, "at_ms": now_ms(), **fields}
        with self._journal.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def log(self, source: str, level: str, message: str, **fields: str) -> None:
        line = pb.SandboxLogLine(
            sandbox_id=self._id,
            timestamp_ms=now_ms(),
            level=level,
            target=f"openshell_{source}",
            message=message,
            source=source,
            fields=fields,
        )
        delay = LOG_DELAY if level == "OCSF" else 0
        asyncio.get_running_loop().call_later(delay, self._push, line)

    def _push(self, line: pb.SandboxLogLine) -> None:
        self.logs.append(line)
        self.publish(pb.SandboxStreamEvent(log=line))

    def publish(self, event: pb.SandboxStreamEvent | None) -> None:
        """None ends the streams."""
        for watcher in self.watchers:
            watcher.put_nowait(event)
