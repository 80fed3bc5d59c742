"""The calls that read a machine or change its state and settings."""

import time

from boxd._generated import api_pb2 as pb
from grpc import StatusCode

from . import rules
from .machine import BOOTING
from .org import Region


class Machines(Region):
    async def GetVm(self, request: pb.GetVmRequest) -> pb.GetVmResponse:
        machine = self.machine(request.vm_id)
        if time.time() - machine.created_at < self.org.delays["visible_secs"]:
            raise rules.RefusalError(StatusCode.NOT_FOUND, "VM not found")
        return machine.describe()

    async def ListVms(self, request: pb.ListVmsRequest) -> pb.ListVmsResponse:
        selectors = [] if self.org.old else request.label_selector
        return pb.ListVmsResponse(
            vms=[
                machine.describe()
                for machine in self.org.machines.values()
                if machine.region == self.region
                and all(rules.selects(each, machine.traits.labels) for each in selectors)
            ]
        )

    async def DestroyVm(self, request: pb.DestroyVmRequest) -> pb.DestroyVmResponse:
        machine = self.machine(request.vm_id)
        if machine.status != "destroying":
            await machine.enter("destroying")
        return pb.DestroyVmResponse()

    async def StartVm(self, request: pb.StartVmRequest) -> pb.StartVmResponse:
        machine = self.machine(request.vm_id)
        machine.expect("start", "stopped")
        await machine.enter("starting")
        return pb.StartVmResponse()

    async def StopVm(self, request: pb.StopVmRequest) -> pb.StopVmResponse:
        machine = self.machine(request.vm_id)
        machine.expect("stop", "running", "failed", *BOOTING)
        await machine.enter("stopping")
        machine.lose_unflushed(self.org.delays["writeback_secs"])
        return pb.StopVmResponse()

    async def RebootVm(self, request: pb.RebootVmRequest) -> pb.RebootVmResponse:
        machine = self.machine(request.vm_id)
        machine.expect("reboot", "running")
        await machine.reboot()
        return pb.RebootVmResponse()

    async def SuspendVm(self, request: pb.SuspendVmRequest) -> pb.SuspendVmResponse:
        machine = self.machine(request.vm_id)
        machine.expect("suspend", "running")
        await machine.enter("suspended")
        return pb.SuspendVmResponse(suspend_us=1000)

    async def ResumeVm(self, request: pb.ResumeVmRequest) -> pb.ResumeVmResponse:
        machine = self.machine(request.vm_id)
        machine.expect("resume", "suspended", "standby")
        await machine.enter("running")
        return pb.ResumeVmResponse(resume_us=1000)

    async def HibernateVm(self, request: pb.HibernateVmRequest) -> pb.HibernateVmResponse:
        machine = self.machine(request.vm_id)
        machine.expect("hibernate", "running", "suspended", "standby")
        await machine.enter("hibernated")
        return pb.HibernateVmResponse()

    async def WakeVm(self, request: pb.WakeVmRequest) -> pb.WakeVmResponse:
        machine = self.machine(request.vm_id)
        machine.expect("wake", "hibernated")
        await machine.enter("running")
        return pb.WakeVmResponse()

    async def UpdateVmLabels(self, request: pb.UpdateVmLabelsRequest) -> pb.UpdateVmLabelsResponse:
        traits = self.machine(request.vm).traits
        kept = {} if request.replace_all else traits.labels
        labels = {key: kept[key] for key in kept if key not in request.remove} | dict(request.set)
        rules.check_labels(labels)
        traits.labels = labels
        return pb.UpdateVmLabelsResponse(labels=labels)

    async def SetDeleteAfter(self, request: pb.SetDeleteAfterRequest) -> pb.SetDeleteAfterResponse:
        machine = self.machine(request.vm_id)
        machine.delete_after(request.delete_after_secs)
        return pb.SetDeleteAfterResponse(delete_at_ms=machine.describe().delete_at_ms)

    async def SetAutoSuspendTimeout(
        self, request: pb.SetAutoSuspendTimeoutRequest
    ) -> pb.SetAutoSuspendTimeoutResponse:
        self.machine(request.vm_id).auto_suspend = request.timeout_secs
        return pb.SetAutoSuspendTimeoutResponse()

    async def SetAutoHibernateTimeout(
        self, request: pb.SetAutoHibernateTimeoutRequest
    ) -> pb.SetAutoHibernateTimeoutResponse:
        self.machine(request.vm_id).auto_hibernate = request.timeout_secs
        return pb.SetAutoHibernateTimeoutResponse()

    async def SetVmNetworks(self, request: pb.SetVmNetworksRequest) -> pb.SetVmNetworksResponse:
        self.machine(request.vm_id).traits.networks = list(request.networks)
        return pb.SetVmNetworksResponse(networks=request.networks)

    async def SetVmEgressAllow(
        self, request: pb.SetVmEgressAllowRequest
    ) -> pb.SetVmEgressAllowResponse:
        machine = self.machine(request.vm)
        rules.check_egress(request.entries)
        machine.set_egress(list(request.entries))
        return pb.SetVmEgressAllowResponse(entries=request.entries)
