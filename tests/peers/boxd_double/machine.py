"""One machine: its states, timers and way out, over a jail."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from boxd._generated import api_pb2 as pb
from grpc import StatusCode

from jail import Jail
from jail_proxy import Egress

from .rules import GIB, RefusalError, covers
from .variables import Variable, Variables

HOME = "/home/boxd"
STEP = 0.2
EGRESS_DELAY = 0.7
ASLEEP = ("suspended", "standby", "hibernated")
BOOTING = ("pending", "starting", "migrating")
OFF = ("stopped", "failed", "destroyed")
NEXT = dict.fromkeys(BOOTING, "running") | {"stopping": "stopped", "destroying": "destroyed"}
STATES = ("running", *ASLEEP, *OFF, *NEXT)

# Each proxied connection is a task of its own, so this is that connection's host.
_host: ContextVar[str] = ContextVar("host")
# The event loop keeps only weak references to tasks.
_tasks: set[asyncio.Task[None]] = set()


def in_background(work: Coroutine[None, None, None]) -> asyncio.Task[None]:
    task = asyncio.create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task


@dataclass
class Traits:
    """What a restore inherits."""

    vcpu: int
    image: str = ""
    isolated: bool = False
    labels: dict[str, str] = field(default_factory=dict)
    egress: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    secrets: list[str] = field(default_factory=list)
    networks: list[str] = field(default_factory=list)


class Machine:
    def __init__(
        self,
        names: tuple[str, str],
        region: str,
        traits: Traits,
        disk: Path,
        variables: Variables,
        on_gone: Callable[[], object],
    ) -> None:
        self.id, self.name = names
        self.region = region
        self.traits = traits
        self.disk = disk
        self.spec: Any = None
        self.status = "pending"
        self.ssh = True
        self.auto_suspend = 30
        self.auto_hibernate = 4 * 3600
        self.delete_at = 0.0
        self.created_at = self.active_at = time.time()
        self.jail = Jail(disk, HOME, Egress(self._allows, self._swap), self._died)
        self.jail.programs["sync"] = Path(__file__).with_name("sync.sh")
        # Which boot is alive; 0 while the machine is off.
        self.boot = 0
        self._variables = variables
        self._on_gone = on_gone
        self._enforced = traits.egress
        self._changes = 0
        self._lock = asyncio.Lock()

    def describe(self) -> pb.GetVmResponse:
        return pb.GetVmResponse(
            vm_id=self.id,
            name=self.name,
            image_ref=self.traits.image,
            status=self.status,
            auto_suspend_timeout_secs=self.auto_suspend,
            auto_hibernate_timeout_secs=self.auto_hibernate,
            access_domain="boxd.test",
            vcpu=self.traits.vcpu,
            memory_bytes=self.traits.vcpu * 4 * GIB,
            created_at=int(self.created_at),
            isolated=self.traits.isolated,
            networks=self.traits.networks,
            egress_allow=self.traits.egress,
            delete_at_ms=int(self.delete_at * 1000),
            labels=self.traits.labels,
            spec=self.spec,
            ssh_disabled=not self.ssh,
            region=self.region,
            os="linux",
        )

    def expect(self, verb: str, *states: str) -> None:
        if self.status not in states:
            message = f"cannot {verb}: VM is {self.status}"
            raise RefusalError(StatusCode.FAILED_PRECONDITION, message)

    def enter(self, state: str, hold: float = STEP) -> asyncio.Future[None]:
        """Starts the change, which a cancelled call cannot undo. A transition lasts `hold`."""
        self._changes += 1
        # `running` and `stopped` are promises about the jail, so they wait for it.
        if state in NEXT or state in ASLEEP:
            self.status = state
        if state in NEXT:
            asyncio.get_running_loop().call_later(hold, self._move_on, self._changes)
        return asyncio.shield(in_background(self._settle(state, self._changes)))

    def lose_unflushed(self, writeback_secs: float) -> None:
        """Empties the files that a power cut would find only in memory."""
        mark = self.disk / "tmp/.synced"
        flushed = max(time.time() - writeback_secs, mark.stat().st_mtime if mark.exists() else 0)
        for file in (self.disk / "home/workspace").glob("*"):
            if file.is_file() and not file.is_symlink() and file.stat().st_mtime > flushed:
                file.write_bytes(b"")

    async def reboot(self) -> None:
        await self.enter("stopped")
        self.enter("starting")

    async def reach(self) -> None:
        """Wakes the machine for a command or a file call."""
        if self.status in ASLEEP:
            await self.enter("running")
        if self.status in BOOTING:
            message = f"cannot connect to VM agent: VM is {self.status}"
            raise RefusalError(StatusCode.UNAVAILABLE, message)
        self.expect("reach the agent", "running")
        self.touch()

    def touch(self) -> None:
        self.active_at = time.time()

    def delete_after(self, seconds: int) -> None:
        self.delete_at = time.time() + seconds if seconds else 0.0

    def set_egress(self, entries: list[str]) -> None:
        self.traits.egress = entries
        asyncio.get_running_loop().call_later(EGRESS_DELAY, setattr, self, "_enforced", entries)

    def skip_ahead(self, seconds: float) -> None:
        # Deadlines move, not the clock, so that `delete_at_ms` still fits the client's clock.
        self.active_at -= seconds
        if self.delete_at:
            self.delete_at -= seconds

    async def fire_timers(self) -> None:
        now = time.time()
        idle = now - self.active_at
        if self.delete_at and self.delete_at <= now:
            await self.enter("destroyed")
        elif self.status in ("running", "suspended") and 0 < self.auto_hibernate <= idle:
            await self.enter("hibernated")
        elif self.status == "running" and 0 < self.auto_suspend <= idle:
            await self.enter("suspended")

    def environment(self) -> dict[str, str]:
        return {each.name: each.seen() for each in self._reaching()} | self.traits.env

    def _move_on(self, change: int) -> None:
        if change != self._changes or self.status not in NEXT:
            return
        state = NEXT[self.status]
        if state == "running" and self.traits.image == "broken":
            self.enter("failed")
        elif state != "running" or self.traits.image != "never-ready":
            self.enter(state)

    async def _settle(self, state: str, change: int) -> None:
        async with self._lock:
            if self.status == "destroyed":
                return
            if state in OFF or state in ("stopping", "destroying"):
                self.boot = 0
                await self.jail.stop()
            else:
                if not self.boot:
                    await self.jail.start()
                    self.boot = change
                await (self.jail.freeze() if state in ASLEEP else self.jail.thaw())
            if state == "running":
                self.touch()
            if change == self._changes or state == "destroyed":
                self.status = state
            if state == "destroyed":
                self._on_gone()

    def _died(self) -> None:
        self.boot = 0
        self.enter("failed")

    def _reaching(self) -> list[Variable]:
        return [each for each in self._variables.values() if each.reaches(self.traits.secrets)]

    def _allows(self, host: str, _port: int) -> bool:
        _host.set(host)
        self.touch()
        if not self._enforced or any(each.is_for(host) for each in self._reaching()):
            return True
        return self._enforced != ["none"] and any(covers(e, host) for e in self._enforced)

    def _swap(self, header: str) -> str:
        for each in self._reaching():
            if each.is_for(_host.get()):
                header = header.replace(each.placeholder, each.value)
        return header
