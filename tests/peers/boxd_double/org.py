"""Everything that the one org owns, in both regions."""

import itertools
import secrets
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from grpc import StatusCode

from .machine import Machine, Traits
from .rules import RefusalError, check_labels, check_name
from .variables import Variables

TOKEN_TTL = 3600


@dataclass
class Version:
    """One saving of a snapshot."""

    disk: Path
    traits: Traits
    ready_at: float


def remove_tree(folder: Path) -> None:
    if folder.exists():
        # A command may have left folders that their owner cannot enter.
        subprocess.run(["chmod", "-R", "u+rwX", folder], check=False)
        subprocess.run(["rm", "-rf", folder], check=False)


def copy_disk(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    # The source is live, so a file may vanish meanwhile.
    subprocess.run(["cp", "-a", source, target], check=False)


class Org:
    def __init__(self, folder: Path, *, old: bool) -> None:
        self.folder = folder
        self.delays = {"visible_secs": 0.0, "writeback_secs": 30.0}
        self.old = old
        self.key = f"bxd_dummy{secrets.token_hex(12)}"
        self.exchanges = 0
        self.tokens: dict[str, float] = {}
        self.endpoints: dict[str, str] = {}
        self.machines: dict[str, Machine] = {}
        # By region and name.
        self.snapshots: dict[tuple[str, str], list[Version]] = {}
        self.variables: Variables = {}
        self._ids = itertools.count(1)

    def exchange(self, key: object) -> dict[str, object] | None:
        self.exchanges += 1
        if key != self.key:
            return None
        token = f"dummy.jwt.{secrets.token_hex(12)}"
        self.tokens[token] = time.time() + TOKEN_TTL
        return {"token": token, "expires_at": int(self.tokens[token])}

    def authenticate(self, authorization: str) -> None:
        scheme, _, bearer = authorization.partition(" ")
        if scheme != "Bearer":
            raise RefusalError(StatusCode.UNAUTHENTICATED, "missing authorization")
        if (self.old or bearer != self.key) and self.tokens.get(bearer, 0) <= time.time():
            raise RefusalError(StatusCode.UNAUTHENTICATED, "invalid token")

    def find(self, name_or_id: str) -> Machine | None:
        by_id = (each for each in self.machines.values() if each.id == name_or_id)
        return next(by_id, None) or self.machines.get(name_or_id)

    def add(self, name: str, region: str, traits: Traits, source: Path | None) -> Machine:
        name = name or f"machine-{secrets.token_hex(4)}"
        check_name(name)
        check_labels(traits.labels)
        if name in self.machines:
            raise RefusalError(StatusCode.ALREADY_EXISTS, f"name {name!r} is already taken")
        disk = self.folder / "disks" / name
        remove_tree(disk)
        if source:
            copy_disk(source, disk)
        names = (f"vm-{next(self._ids)}", name)
        machine = Machine(
            names, region, traits, disk, self.variables, lambda: self.machines.pop(name)
        )
        self.machines[name] = machine
        machine.enter("pending")
        return machine

    async def fire_timers(self) -> None:
        for machine in list(self.machines.values()):
            await machine.fire_timers()

    async def skip_ahead(self, seconds: float) -> None:
        self.tokens = {token: expiry - seconds for token, expiry in self.tokens.items()}
        for machine in self.machines.values():
            machine.skip_ahead(seconds)
        await self.fire_timers()


class Region:
    """The base of each group of methods: a call sees the machines of one region."""

    def __init__(self, org: Org, region: str) -> None:
        self.org = org
        self.region = region

    def machine(self, name_or_id: str) -> Machine:
        machine = self.org.find(name_or_id)
        if not machine or machine.region != self.region:
            raise RefusalError(StatusCode.NOT_FOUND, "VM not found")
        return machine

    def versions(self, snapshot: str) -> list[Version]:
        if versions := self.org.snapshots.get((self.region, snapshot)):
            return versions
        raise RefusalError(StatusCode.NOT_FOUND, "snapshot not found")
