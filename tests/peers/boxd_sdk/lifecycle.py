"""One lifecycle through the official SDK, for another client to mirror step by step.

Waiting polls, so the number of `GetVm` and `GetSnapshot` calls in a row varies.
"""

from boxd import MachineAgentOutdatedError

from . import connect, until

boxd = connect()
machines = boxd.machines

vm = machines.create(
    "demo-1",
    vcpu=2,
    memory="8G",
    isolated=True,
    labels={"app": "demo"},
    auto_suspend_timeout=0,
    ssh=False,
    delete_after=900,
).id
machines.wait_until_ready(vm)
assert machines.exec(vm, "echo hi").stdout == "hi\n"
try:
    machines.fs.write(vm, "/tmp/a", b"hi", mode=0o600)
    assert machines.fs.read(vm, "/tmp/a") == b"hi"
except MachineAgentOutdatedError:
    machines.files.upload(vm, "/tmp/a", b"hi")
    assert machines.files.download(vm, "/tmp/a") == b"hi"
machines.update_labels(vm, set={"app": "demo", "run": "2"}, replace_all=True)
machines.set_egress_allow(vm, ["api.example.com"])
machines.set_delete_after(vm, 600)
machines.set_auto_hibernate_timeout(vm, 0)
assert [each.id for each in machines.list(labels={"app": "demo", "run": "2"})] == [vm]

machines.pause(vm)
machines.resume(vm)
machines.hibernate(vm)
machines.wake(vm)
machines.stop(vm)
until(lambda: machines.get(vm).status == "stopped")
machines.start(vm)
machines.wait_until_ready(vm)

boxd.snapshots.create(vm, "golden")
until(lambda: boxd.snapshots.get("golden").status == "ready")
restored = machines.create("demo-2", from_snapshot="golden", isolated=True, delete_after=900).id

boxd.secrets.set("DEMO_KEY", "fake", scope="unattached", domains=["api.example.com"])
with_spec = machines.create(
    "demo-4",
    spec={
        "version": 1,
        "size": "2x8",
        "labels": {"app": "demo"},
        "isolated": True,
        "egress": ["api.example.com"],
        "secrets": ["DEMO_KEY"],
    },
    auto_suspend_timeout=0,
    delete_after=900,
).id
boxd.secrets.delete("DEMO_KEY", scope="unattached")

boxd.snapshots.delete("golden")
for each in (with_spec, restored, vm):
    machines.delete(each)
