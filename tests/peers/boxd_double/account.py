"""The calls on snapshots, variables, regions and the caller."""

import copy
import secrets
import time

from boxd._generated import api_pb2 as pb
from grpc import StatusCode

from . import rules
from .machine import STEP
from .org import Region, Version, copy_disk
from .rules import RefusalError, require
from .variables import Variable

HOME_REGION = "fra"


class Account(Region):
    async def Whoami(self, _request: pb.WhoamiRequest) -> pb.WhoamiResponse:
        self._at_home()
        return pb.WhoamiResponse(user_id="user-1", display_name="Test User")

    async def ListRegions(self, _request: pb.ListRegionsRequest) -> pb.ListRegionsResponse:
        regions = [
            pb.Region(
                id=name, name=name, api_endpoint=url, home=name == HOME_REGION, org_state="enabled"
            )
            for name, url in self.org.endpoints.items()
        ]
        return pb.ListRegionsResponse(regions=regions, org_id="org-1", this_region=self.region)

    async def SetVar(self, request: pb.SetVarRequest) -> pb.VarReply:
        self._at_home()
        require(request.kind in ("env", "secret"), "kind must be env or secret")
        require(request.kind == "secret" or not request.domains, "only a secret has domains")
        rules.check_variable(request.name)
        scope = request.scope or "shared"
        variable = Variable(request.name, request.value, scope, list(request.domains))
        self.org.variables[request.kind, request.name, scope] = variable
        return pb.VarReply(message=f"set {request.name}")

    async def RemoveVar(self, request: pb.RemoveVarRequest) -> pb.VarReply:
        self._at_home()
        key = (request.kind, request.name, request.scope or "shared")
        if not self.org.variables.pop(key, None):
            raise RefusalError(StatusCode.NOT_FOUND, "variable not found")
        return pb.VarReply(message=f"removed {request.name}")

    async def CreateSnapshot(self, request: pb.CreateSnapshotRequest) -> pb.CreateSnapshotResponse:
        machine = self.machine(request.vm)
        machine.expect("snapshot", "running")
        rules.check_name(request.name)
        disk = self.org.folder / "snapshots" / secrets.token_hex(8)
        copy_disk(machine.disk, disk)
        versions = self.org.snapshots.setdefault((self.region, request.name), [])
        versions.append(Version(disk, copy.deepcopy(machine.traits), time.time() + STEP))
        return pb.CreateSnapshotResponse(
            snapshot_id=f"snap-{request.name}",
            name=request.name,
            version=len(versions),
            status="pending",
        )

    async def GetSnapshot(self, request: pb.GetSnapshotRequest) -> pb.GetSnapshotResponse:
        return pb.GetSnapshotResponse(snapshot=self._describe(request.name))

    async def ListSnapshots(self, _request: pb.ListSnapshotsRequest) -> pb.ListSnapshotsResponse:
        names = [name for region, name in self.org.snapshots if region == self.region]
        return pb.ListSnapshotsResponse(snapshots=[self._describe(name) for name in names])

    async def DeleteSnapshot(self, request: pb.DeleteSnapshotRequest) -> pb.DeleteSnapshotResponse:
        self.versions(request.name)
        del self.org.snapshots[self.region, request.name]
        return pb.DeleteSnapshotResponse()

    def _describe(self, name: str) -> pb.SnapshotInfo:
        # While a later version is being saved, the snapshot shows the earlier one as ready.
        done = sum(each.ready_at <= time.time() for each in self.versions(name))
        return pb.SnapshotInfo(
            snapshot_id=f"snap-{name}",
            name=name,
            version=done,
            status="ready" if done else "pending",
            storage="local",
            region=self.region,
        )

    def _at_home(self) -> None:
        if self.region != HOME_REGION:
            raise RefusalError(StatusCode.FAILED_PRECONDITION, "ask the home region")
