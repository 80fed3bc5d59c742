"""The RPCs of `openshell.v1.OpenShell`, each under its own name."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from pathlib import Path

from grpc import StatusCode
from shoreguard.client._proto import datamodel_pb2 as dm
from shoreguard.client._proto import openshell_pb2 as pb
from shoreguard.client._proto import sandbox_pb2 as sb

from .events import now_ms
from .execs import feed_once, feed_stream, relay
from .profiles import PROFILES
from .rules import check_environment, check_name, find, require
from .sandbox import Sandbox
from .settings import SETTINGS

LEVELS = {"ERROR": 4, "WARN": 3, "OCSF": 2, "INFO": 2, "DEBUG": 1}


def page[T](items: Iterable[T], offset: int, limit: int) -> list[T]:
    return list(items)[offset : offset + (limit or 100)]


def redacted(provider: dm.Provider) -> dm.Provider:
    hidden = dict.fromkeys(provider.credentials, "REDACTED")
    return dm.Provider(
        metadata=provider.metadata, type=provider.type, credentials=hidden, config=provider.config
    )


class Gateway:
    def __init__(self, folder: Path) -> None:
        self.sandboxes: dict[str, Sandbox] = {}
        self._providers: dict[str, dm.Provider] = {}
        self._deleting: dict[str, asyncio.Task[None]] = {}
        self._folder = folder

    def _named(self, name: str) -> Sandbox:
        return find(self.sandboxes, name, "sandbox")

    def _with_id(self, sandbox_id: str) -> Sandbox:
        return find({each.meta.id: each for each in self.sandboxes.values()}, sandbox_id, "sandbox")

    def Health(self, _: pb.HealthRequest) -> pb.HealthResponse:
        version = SETTINGS.reported_version or SETTINGS.version
        return pb.HealthResponse(status=pb.SERVICE_STATUS_HEALTHY, version=version)

    def CreateSandbox(self, request: pb.CreateSandboxRequest) -> pb.SandboxResponse:
        name = request.name = request.name or f"sandbox-{uuid.uuid4().hex[:8]}"
        check_name(name)
        check_environment(request.spec.environment)
        require(name not in self.sandboxes, "sandbox already exists", StatusCode.ALREADY_EXISTS)
        misread = request.spec.gpu and SETTINGS.is_at_least(0, 0, 69)
        require(not misread, "failed to decode Protobuf message", StatusCode.INTERNAL)
        for provider in request.spec.providers:
            known = provider in self._providers
            require(known, "provider not found", StatusCode.FAILED_PRECONDITION)
        providers = [self._providers[each] for each in request.spec.providers]
        self.sandboxes[name] = Sandbox(self._folder, request, providers)
        return pb.SandboxResponse(sandbox=self.sandboxes[name].message())

    def GetSandbox(self, request: pb.GetSandboxRequest) -> pb.SandboxResponse:
        return pb.SandboxResponse(sandbox=self._named(request.name).message())

    def ListSandboxes(self, request: pb.ListSandboxesRequest) -> pb.ListSandboxesResponse:
        listed = page(self.sandboxes.values(), request.offset, request.limit)
        return pb.ListSandboxesResponse(sandboxes=[each.message() for each in listed])

    def DeleteSandbox(self, request: pb.DeleteSandboxRequest) -> pb.DeleteSandboxResponse:
        name = request.name
        sandbox = self._named(name)

        async def finish() -> None:
            await sandbox.finish_deleting()
            del self.sandboxes[name], self._deleting[name]

        if name not in self._deleting:
            sandbox.begin_deleting()
            self._deleting[name] = asyncio.create_task(finish())
        return pb.DeleteSandboxResponse(deleted=True)

    async def ExecSandbox(
        self, request: pb.ExecSandboxRequest
    ) -> AsyncGenerator[pb.ExecSandboxEvent]:
        command = await self._with_id(request.sandbox_id).run(request)
        events = relay(command, feed_once(command, request.stdin), request.timeout_seconds)
        async with contextlib.aclosing(events):
            async for event in events:
                yield event

    async def ExecSandboxInteractive(
        self, inputs: AsyncIterator[pb.ExecSandboxInput]
    ) -> AsyncGenerator[pb.ExecSandboxEvent]:
        first = await anext(inputs, pb.ExecSandboxInput())
        require(first.HasField("start"), "the first message must be start")
        command = await self._with_id(first.start.sandbox_id).run(first.start)
        events = relay(command, feed_stream(command, inputs), first.start.timeout_seconds)
        async with contextlib.aclosing(events):
            async for event in events:
                yield event

    async def WatchSandbox(
        self, request: pb.WatchSandboxRequest
    ) -> AsyncGenerator[pb.SandboxStreamEvent]:
        sandbox = self._with_id(request.id)
        follows = {
            "sandbox": request.follow_status,
            "log": request.follow_logs,
            "event": request.follow_events,
        }
        queue: asyncio.Queue[pb.SandboxStreamEvent | None] = asyncio.Queue()
        queue.put_nowait(pb.SandboxStreamEvent(sandbox=sandbox.message()))
        for line in sandbox.events.logs[-(request.log_tail_lines or 200) :]:
            queue.put_nowait(pb.SandboxStreamEvent(log=line))
        sandbox.events.watchers.add(queue)
        try:
            while event := await queue.get():
                if follows.get(event.WhichOneof("payload"), True):
                    yield event
        finally:
            sandbox.events.watchers.discard(queue)

    def GetSandboxLogs(self, request: pb.GetSandboxLogsRequest) -> pb.GetSandboxLogsResponse:
        logs = self._with_id(request.sandbox_id).events.logs
        wanted = [
            line
            for line in logs
            if line.timestamp_ms >= request.since_ms
            and (not request.sources or line.source in request.sources)
            and LEVELS[line.level] >= LEVELS.get(request.min_level.upper(), 0)
        ]
        tail = wanted[-(request.lines or 2000) :]
        return pb.GetSandboxLogsResponse(logs=tail, buffer_total=len(logs))

    def GetSandboxPolicyStatus(
        self, request: pb.GetSandboxPolicyStatusRequest
    ) -> pb.GetSandboxPolicyStatusResponse:
        policies = self._named(request.name).policies
        revision = find(policies.revisions, request.version or policies.latest.version, "revision")
        return pb.GetSandboxPolicyStatusResponse(
            revision=revision, active_version=policies.active_version
        )

    def ListSandboxPolicies(
        self, request: pb.ListSandboxPoliciesRequest
    ) -> pb.ListSandboxPoliciesResponse:
        newest_first = reversed(self._named(request.name).policies.revisions.values())
        listed = page(newest_first, request.offset, request.limit)
        return pb.ListSandboxPoliciesResponse(revisions=listed)

    def GetSandboxConfig(self, request: sb.GetSandboxConfigRequest) -> sb.GetSandboxConfigResponse:
        policies = self._with_id(request.sandbox_id).policies
        source = sb.POLICY_SOURCE_GLOBAL if SETTINGS.global_policy else sb.POLICY_SOURCE_SANDBOX
        return sb.GetSandboxConfigResponse(
            policy=policies.effective(policies.latest.policy), policy_source=source
        )

    def UpdateConfig(self, request: pb.UpdateConfigRequest) -> pb.UpdateConfigResponse:
        policies = self._named(request.name).policies
        whole = request.HasField("policy")
        require(whole, "the double takes whole policies only", StatusCode.UNIMPLEMENTED)
        policies.check(request.policy)
        revision = policies.submit(request.policy)
        return pb.UpdateConfigResponse(version=revision.version, policy_hash=revision.policy_hash)

    def GetDraftPolicy(self, request: pb.GetDraftPolicyRequest) -> pb.GetDraftPolicyResponse:
        drafts = self._named(request.name).drafts
        return pb.GetDraftPolicyResponse(
            chunks=drafts.with_status(request.status_filter),
            draft_version=drafts.version,
            last_analyzed_at_ms=now_ms(),
        )

    def ApproveDraftChunk(
        self, request: pb.ApproveDraftChunkRequest
    ) -> pb.ApproveDraftChunkResponse:
        revision = self._named(request.name).drafts.approve(request.chunk_id)
        return pb.ApproveDraftChunkResponse(
            policy_version=revision.version, policy_hash=revision.policy_hash
        )

    def RejectDraftChunk(self, request: pb.RejectDraftChunkRequest) -> pb.RejectDraftChunkResponse:
        self._named(request.name).drafts.reject(request.chunk_id, request.reason)
        return pb.RejectDraftChunkResponse()

    def UndoDraftChunk(self, request: pb.UndoDraftChunkRequest) -> pb.UndoDraftChunkResponse:
        revision = self._named(request.name).drafts.undo(request.chunk_id)
        return pb.UndoDraftChunkResponse(
            policy_version=revision.version, policy_hash=revision.policy_hash
        )

    def ApproveAllDraftChunks(
        self, request: pb.ApproveAllDraftChunksRequest
    ) -> pb.ApproveAllDraftChunksResponse:
        return self._named(request.name).drafts.approve_all(request.include_security_flagged)

    def ClearDraftChunks(self, request: pb.ClearDraftChunksRequest) -> pb.ClearDraftChunksResponse:
        return pb.ClearDraftChunksResponse(chunks_cleared=self._named(request.name).drafts.clear())

    def GetDraftHistory(self, request: pb.GetDraftHistoryRequest) -> pb.GetDraftHistoryResponse:
        return pb.GetDraftHistoryResponse(entries=self._named(request.name).drafts.history)

    def GetProviderProfile(
        self, request: pb.GetProviderProfileRequest
    ) -> pb.ProviderProfileResponse:
        find(PROFILES, request.id, "provider profile")
        return pb.ProviderProfileResponse(profile=pb.ProviderProfile(id=request.id))

    def ListSandboxProviders(
        self, request: pb.ListSandboxProvidersRequest
    ) -> pb.ListSandboxProvidersResponse:
        providers = self._named(request.sandbox_name).providers
        return pb.ListSandboxProvidersResponse(providers=map(redacted, providers))

    def CreateProvider(self, request: pb.CreateProviderRequest) -> pb.ProviderResponse:
        provider, meta = request.provider, request.provider.metadata
        require(meta.name and provider.type, "provider name and type are required")
        require(meta.name not in self._providers, "provider exists", StatusCode.ALREADY_EXISTS)
        meta.id, meta.created_at_ms = str(uuid.uuid4()), now_ms()
        self._providers[meta.name] = provider
        return pb.ProviderResponse(provider=redacted(provider))

    def GetProvider(self, request: pb.GetProviderRequest) -> pb.ProviderResponse:
        provider = find(self._providers, request.name, "provider")
        return pb.ProviderResponse(provider=redacted(provider))

    def UpdateProvider(self, request: pb.UpdateProviderRequest) -> pb.ProviderResponse:
        provider = find(self._providers, request.provider.metadata.name, "provider")
        provider.credentials.update(request.provider.credentials)
        provider.config.update(request.provider.config)
        return pb.ProviderResponse(provider=redacted(provider))

    def ListProviders(self, request: pb.ListProvidersRequest) -> pb.ListProvidersResponse:
        listed = page(self._providers.values(), request.offset, request.limit)
        return pb.ListProvidersResponse(providers=map(redacted, listed))

    def DeleteProvider(self, request: pb.DeleteProviderRequest) -> pb.DeleteProviderResponse:
        deleted = self._providers.pop(request.name, None) is not None
        return pb.DeleteProviderResponse(deleted=deleted)
