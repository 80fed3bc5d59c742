"""The two ways to make a machine."""

import copy
import time
from pathlib import Path
from typing import Any

from boxd._generated import api_pb2 as pb
from grpc import StatusCode

from . import rules
from .machine import Machine, Traits
from .org import Region
from .rules import RefusalError, require


class Creation(Region):
    async def CreateVm(self, request: pb.CreateVmRequest) -> pb.CreateVmResponse:
        vcpu = rules.vcpu_of(request.config.vcpu, request.config.memory_bytes)
        traits = Traits(vcpu, request.image_ref, env={each.key: each.value for each in request.env})
        if request.HasField("spec"):
            require(not request.image_ref and not request.env, "a spec excludes image and env")
            self._apply_spec(request, traits)
            traits.vcpu = rules.vcpu_of_spec(request.spec.size)
        return self._reply(pb.CreateVmResponse, self._add(request, traits, None))

    async def CreateVmFromSnapshot(
        self, request: pb.CreateVmFromSnapshotRequest
    ) -> pb.CreateVmResponse:
        require(not _is_sized(request) and not request.spec.size, "a restore keeps its size")
        name, _, pin = request.snapshot.partition("@")
        versions = self.versions(name)
        if pin:
            versions = [each for number, each in enumerate(versions, 1) if str(number) == pin]
            if not versions:
                raise RefusalError(StatusCode.NOT_FOUND, "snapshot version not found")
        ready = [each for each in versions if each.ready_at <= time.time()]
        if not ready:
            raise RefusalError(StatusCode.FAILED_PRECONDITION, "snapshot is not ready")
        traits = copy.deepcopy(ready[-1].traits)
        # Nothing says that a restore keeps the list, so a client must not count on it.
        traits.egress = []
        if request.HasField("spec"):
            self._apply_spec(request, traits)
        return self._reply(pb.CreateVmResponse, self._add(request, traits, ready[-1].disk))

    def _apply_spec(self, request: Any, traits: Traits) -> None:
        spec = request.spec
        require(spec.version == 1, "unsupported spec version")
        mixed = request.labels or request.isolated or _is_sized(request)
        require(not mixed, "a spec excludes top-level labels, isolated and sizing")
        rules.check_egress(spec.egress)
        known = {name for kind, name, _ in self.org.variables if kind == "secret"}
        for name in spec.secrets:
            require(name in known, f"unknown secret {name!r}")
        traits.isolated |= spec.isolated
        traits.labels |= dict(spec.labels)
        traits.env |= dict(spec.env)
        traits.egress = list(spec.egress)
        traits.secrets = list(spec.secrets)

    def _add(self, request: Any, traits: Traits, source: Path | None) -> Machine:
        for name in traits.env:
            rules.check_variable(name)
        traits.isolated |= request.isolated
        traits.labels |= dict(request.labels)
        machine = self.org.add(request.name, self.region, traits, source)
        if getattr(request, "spec", None) and request.HasField("spec"):
            machine.spec = request.spec
        if request.config.srf.HasField("auto_suspend_timeout_secs"):
            machine.auto_suspend = request.config.srf.auto_suspend_timeout_secs
        if request.config.network.HasField("ssh"):
            machine.ssh = request.config.network.ssh
        if not self.org.old:
            machine.delete_after(request.delete_after_secs)
        return machine

    def _reply(self, kind: Any, machine: Machine) -> Any:
        whole = None if self.org.old else machine.describe()
        return kind(vm_id=machine.id, name=machine.name, status=machine.status, machine=whole)


def _is_sized(request: Any) -> bool:
    return bool(request.config.vcpu or request.config.memory_bytes or request.config.disk_bytes)
