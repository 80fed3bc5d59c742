"""Denied requests, as draft rules that await a decision."""

import asyncio
import re
import uuid

from grpc import StatusCode
from shoreguard.client._proto import openshell_pb2 as pb

from .events import Events, now_ms
from .policy import CLAUDE, Policies, rule
from .rules import find, require
from .settings import SETTINGS

# A draft for one of these carries a security note, so approve-all skips it.
FLAGGED_PORTS = {22, 3306, 5432, 6379}


class Drafts:
    def __init__(self, events: Events, policies: Policies) -> None:
        self.chunks: dict[str, pb.PolicyChunk] = {}
        self.history: list[pb.DraftHistoryEntry] = []
        self.version = 0
        self._events = events
        self._policies = policies
        self._unsent: list[tuple[str, int, int]] = []

    def with_status(self, status: str) -> list[pb.PolicyChunk]:
        return [chunk for chunk in self.chunks.values() if status in ("", chunk.status)]

    def denied(self, host: str, port: int) -> None:
        self._unsent.append((host, port, now_ms()))

    async def flush(self) -> None:
        while True:
            await asyncio.sleep(SETTINGS.flush_secs)
            while self._unsent:
                self._propose(*self._unsent.pop(0))

    def _propose(self, host: str, port: int, seen_ms: int) -> None:
        name = f"allow_{re.sub(r'[^a-z0-9]', '_', host)}_{port}"
        proposed = rule(name, CLAUDE, [host], port)
        proposed.endpoints[0].advisor_proposed = True
        for chunk in self.chunks.values():
            if chunk.proposed_rule == proposed:
                chunk.hit_count += 1
                chunk.last_seen_ms = seen_ms
                return
        chunk = pb.PolicyChunk(
            id=str(uuid.uuid4()),
            rule_name=name,
            proposed_rule=proposed,
            rationale=f"Allow {CLAUDE} to connect to {host}:{port}.",
            security_notes=f"Port {port} is a sensitive service." if port in FLAGGED_PORTS else "",
            confidence=0.5,
            stage="initial",
            created_at_ms=now_ms(),
            first_seen_ms=seen_ms,
            last_seen_ms=seen_ms,
            hit_count=1,
            binary=CLAUDE,
        )
        self.chunks[chunk.id] = chunk
        self._move(chunk, "pending", "proposed")

    def approve(self, chunk_id: str) -> pb.SandboxPolicyRevision:
        return self._approve([self._chunk(chunk_id, "pending", "rejected")])

    def approve_all(self, include_flagged: bool) -> pb.ApproveAllDraftChunksResponse:
        pending = self.with_status("pending")
        require(pending, "no pending chunks to approve", StatusCode.FAILED_PRECONDITION)
        chosen = [chunk for chunk in pending if include_flagged or not chunk.security_notes]
        revision = self._approve(chosen)
        return pb.ApproveAllDraftChunksResponse(
            policy_version=revision.version,
            policy_hash=revision.policy_hash,
            chunks_approved=len(chosen),
            chunks_skipped=len(pending) - len(chosen),
        )

    def reject(self, chunk_id: str, reason: str) -> None:
        chunk = self._chunk(chunk_id, "pending", "approved")
        if chunk.status == "approved":
            self._withdraw(chunk)
        chunk.rejection_reason = reason
        self._move(chunk, "rejected", "rejected", reason)

    def undo(self, chunk_id: str) -> pb.SandboxPolicyRevision:
        chunk = self._chunk(chunk_id, "approved")
        self._move(chunk, "pending", "undone")
        return self._withdraw(chunk)

    def clear(self) -> int:
        pending = self.with_status("pending")
        for chunk in pending:
            self._move(self.chunks.pop(chunk.id), "cleared", "cleared")
        return len(pending)

    def _chunk(self, chunk_id: str, *statuses: str) -> pb.PolicyChunk:
        chunk = find(self.chunks, chunk_id, "chunk")
        message = f"chunk is {chunk.status}"
        require(chunk.status in statuses, message, StatusCode.FAILED_PRECONDITION)
        return chunk

    def _approve(self, chunks: list[pb.PolicyChunk]) -> pb.SandboxPolicyRevision:
        policy = self._policies.draft()
        for chunk in chunks:
            policy.network_policies[chunk.rule_name].CopyFrom(chunk.proposed_rule)
        self._policies.check(policy)
        for chunk in chunks:
            self._move(chunk, "approved", "approved")
        return self._policies.submit(policy)

    def _withdraw(self, chunk: pb.PolicyChunk) -> pb.SandboxPolicyRevision:
        policy = self._policies.draft()
        policy.network_policies.pop(chunk.rule_name, None)
        return self._policies.submit(policy)

    def _move(self, chunk: pb.PolicyChunk, status: str, event: str, reason: str = "") -> None:
        chunk.status = status
        chunk.decided_at_ms = 0 if status == "pending" else now_ms()
        self.version += 1
        summary = f"Rule {chunk.rule_name} {event}" + (f": {reason}" if reason else "")
        self.history.append(
            pb.DraftHistoryEntry(
                timestamp_ms=now_ms(), event_type=event, description=summary, chunk_id=chunk.id
            )
        )
        update = pb.DraftPolicyUpdate(
            draft_version=self.version,
            new_chunks=int(event == "proposed"),
            total_pending=len(self.with_status("pending")),
            summary=summary,
        )
        self._events.publish(pb.SandboxStreamEvent(draft_policy_update=update))
