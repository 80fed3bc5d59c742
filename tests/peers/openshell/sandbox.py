"""One sandbox: its phases, its jail and what may leave it."""

import asyncio
import shutil
import uuid
from pathlib import Path

from grpc import StatusCode
from shoreguard.client._proto import datamodel_pb2 as dm
from shoreguard.client._proto import openshell_pb2 as pb

from jail import OLDEST_CLAUDE, Jail
from jail_command import Command, JailDownError
from jail_proxy import Egress

from . import profiles
from .drafts import Drafts
from .events import Events, now_ms
from .policy import Policies, base_policy
from .rules import RefusalError, command_line, require

PROVISIONING_TIME = 0.2
DELETING_TIME = 0.5
PLACEHOLDER = "openshell:resolve:env:"


class Sandbox:
    def __init__(
        self, folder: Path, request: pb.CreateSandboxRequest, providers: list[dm.Provider]
    ) -> None:
        self.meta = dm.ObjectMeta(
            id=str(uuid.uuid4()), name=request.name, created_at_ms=now_ms(), labels=request.labels
        )
        self.spec = spec = request.spec
        self.events = Events(folder / "journal", request.name, self.meta.id)
        self.events.record(
            "create", image=spec.template.image, gpu=spec.gpu, providers=list(spec.providers)
        )
        first = spec.policy if spec.HasField("policy") else base_policy()
        if spec.template.image == "offline":
            first.ClearField("network_policies")
        self.policies = Policies(self.events, first, profiles.rules(providers))
        self.drafts = Drafts(self.events, self.policies)
        self.providers = providers
        self._credentials = profiles.credentials(providers)
        self._supervisor = asyncio.gather(self.policies.poll(), self.drafts.flush())
        disk = folder / "disks" / request.name
        # A disk outlives its sandbox, for tests to search, until the name is used again.
        shutil.rmtree(disk, ignore_errors=True)
        self.jail = Jail(disk, "/sandbox", Egress(self._judge, self._resolve), self._fail)
        if not spec.template.image:
            self.jail.programs["claude"] = OLDEST_CLAUDE
        self.phase = pb.SANDBOX_PHASE_PROVISIONING
        self._provisioning = asyncio.create_task(self._provision())

    def message(self) -> pb.Sandbox:
        status = pb.SandboxStatus(
            sandbox_name=self.meta.name,
            phase=self.phase,
            current_policy_version=self.policies.active_version,
        )
        return pb.Sandbox(metadata=self.meta, spec=self.spec, status=status)

    async def run(self, request: pb.ExecSandboxRequest) -> Command:
        line = command_line(request)
        ready = self.phase == pb.SANDBOX_PHASE_READY
        require(ready, "sandbox is not ready", StatusCode.FAILED_PRECONDITION)
        self.events.record("exec", command=line, tty=request.tty)
        self.events.log("gateway", "INFO", "exec started", command_preview=line[:120])
        env = dict(self.spec.environment) | {key: PLACEHOLDER + key for key in self._credentials}
        size = (request.rows or 24, request.cols or 80)
        try:
            return await self.jail.run(["bash", "-lc", line], env, tty=request.tty, size=size)
        except JailDownError as error:
            raise RefusalError(StatusCode.UNAVAILABLE, "sandbox is not reachable") from error

    def begin_deleting(self) -> None:
        self.events.record("delete")
        self._supervisor.cancel()
        self._enter(pb.SANDBOX_PHASE_DELETING)

    async def finish_deleting(self) -> None:
        await self._provisioning
        await self.jail.stop()
        await asyncio.sleep(DELETING_TIME)
        self.events.publish(None)

    async def _provision(self) -> None:
        await asyncio.sleep(PROVISIONING_TIME)
        match self.spec.template.image:
            case "never-ready":
                pass
            case "broken":
                self._fail()
            case _:
                try:
                    await self.jail.start()
                except JailDownError, OSError:
                    self._fail()
                else:
                    self._enter(pb.SANDBOX_PHASE_READY)

    def _fail(self) -> None:
        self._enter(pb.SANDBOX_PHASE_ERROR)

    def _enter(self, phase: pb.SandboxPhase) -> None:
        if self.phase == pb.SANDBOX_PHASE_DELETING:
            return
        self.phase = phase
        self.meta.resource_version += 1
        name = pb.SandboxPhase.Name(phase).removeprefix("SANDBOX_PHASE_").lower()
        self.events.publish(pb.SandboxStreamEvent(sandbox=self.message()))
        event = pb.PlatformEvent(
            timestamp_ms=now_ms(), source="driver", type="Normal", reason=name, message=name
        )
        self.events.publish(pb.SandboxStreamEvent(event=event))
        self.events.log("gateway", "INFO", f"sandbox phase is {name}")

    def _judge(self, host: str, port: int) -> bool:
        allowed = self.policies.allows(host, port)
        verdict = "allow" if allowed else "deny"
        hosts = self.policies.hosts()
        self.events.record("request", host=host, port=port, verdict=verdict, hosts=hosts)
        said = "[INFO] ALLOWED" if allowed else "[MED] DENIED"
        self.events.log("sandbox", "OCSF", f"NET:OPEN {said} claude(7) -> {host}:{port} [policy:-]")
        if not allowed:
            self.drafts.denied(host, port)
        return allowed

    def _resolve(self, header: str) -> str:
        # Longest first, as one key may begin with another.
        for key in sorted(self._credentials, key=len, reverse=True):
            header = header.replace(PLACEHOLDER + key, self._credentials[key])
        return header
