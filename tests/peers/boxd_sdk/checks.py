"""Checks of the double's own rules. Usage: python -m boxd_sdk.checks CHECK [ARGUMENT...]"""

import contextlib
import http.server
import os
import sys
import threading
import time
from collections.abc import Iterator

import grpc
from boxd import BoxdError
from boxd._generated import api_pb2 as pb
from boxd._generated.api_pb2_grpc import BoxdApiStub
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from . import connect, until

boxd = connect()
machines = boxd.machines


@contextlib.contextmanager
def refused(code: str, reason: str | None = None) -> Iterator[None]:
    try:
        yield
    except BoxdError as error:
        assert error.code == code and reason in (None, error.reason), (error.code, error)
    else:
        raise AssertionError(f"expected {code}")


def ready(name: str) -> str:
    machines.create(name, delete_after=900)
    return machines.wait_until_ready(name, poll_interval=0.1).id


def sh(vm: str, script: str) -> str:
    return str(machines.exec(vm, script).stdout)


def commands() -> None:
    vm = ready("commands")
    result = machines.exec(vm, "id -un; pwd; echo oops >&2; exit 7")
    assert (result.stdout, result.stderr, result.exit_code) == ("boxd\n/home/boxd\n", "oops\n", 7)
    assert sh(vm, "cat; setsid sleep 601 > /dev/null 2>&1 &") == ""
    with contextlib.suppress(BoxdError):
        machines.exec(vm, "(trap '' TERM; sleep 602) & trap 'touch term' TERM; wait", timeout=2)
    until(lambda: sh(vm, "ls; pgrep -xaf 'sleep 60.' | cut -d' ' -f3") == "term\n601\n")

    machines.pause(vm)
    with refused("failed_precondition"):
        machines.wake(vm)
    assert sh(vm, "pgrep -xcf 'sleep 601'") == "1\n"
    machines.stop(vm)
    until(lambda: machines.get(vm).status == "stopped")
    with refused("failed_precondition"):
        sh(vm, "true")
    machines.start(vm)
    machines.wait_until_ready(vm)
    assert sh(vm, "ls; pgrep -xcf 'sleep 601'") == "term\n0\n"


def files() -> None:
    vm = ready("files")
    data = os.urandom(5 << 20)
    machines.fs.write(vm, "/tmp/new/big", data, mode=0o600)
    assert machines.fs.read(vm, "/tmp/new/big") == data
    assert machines.files.download(vm, "/tmp/new/big") == data
    assert sh(vm, "stat -c %a /tmp/new/big") == "600\n"
    with refused("failed_precondition", "directory_not_empty"):
        machines.fs.remove(vm, "/tmp/new")
    machines.fs.remove(vm, "/tmp/new", recursive=True)
    with refused("not_found", "not_found"):
        machines.fs.read(vm, "/tmp/new/big")


def refusals() -> None:
    ready("plain")
    with refused("already_exists"):
        machines.create("plain")
    with refused("invalid_argument"):
        machines.create("Not_A_Name")
    with refused("not_found"):
        machines.get("plain", region="nyc")
    with refused("unauthenticated"):
        connect("bxd_wrong").machines.list()

    # The bare stub, for requests that the SDK would not send.
    stub = BoxdApiStub(grpc.insecure_channel(boxd.base_url.removeprefix("http://")))
    metadata = [("authorization", f"Bearer {os.environ['BOXD_API_KEY']}")]
    plain = stub.GetVm(pb.GetVmRequest(vm_id="plain"), metadata=metadata)
    assert not plain.isolated and not plain.egress_allow
    for request, code in [
        (pb.CreateVmRequest(isolated=True, spec={"version": 1}), "INVALID_ARGUMENT"),
        (pb.CreateVmRequest(config={"vcpu": 3}), "INVALID_ARGUMENT"),
        (pb.CreateVmRequest(labels={"boxd/a": ""}), "INVALID_ARGUMENT"),
        (pb.CreateVmRequest(name="a" * (4 << 20)), "RESOURCE_EXHAUSTED"),
    ]:
        assert stub.CreateVm.future(request, metadata=metadata).code().name == code
    chunks = [pb.ExecChunk(vm_id="plain", command="cat"), pb.ExecChunk(data=bytes(4 << 20))]
    assert stub.Exec(iter(chunks), metadata=metadata).code().name == "RESOURCE_EXHAUSTED"


class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.headers["x-key"].encode())


def egress() -> None:
    server = http.server.HTTPServer(("127.0.0.1", 0), Echo)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def fetch(vm: str, host: str) -> str:
        return sh(vm, f'curl -sf -H "x-key: ${{KEY:-unset}}" http://{host}:{server.server_port}')

    boxd.secrets.set("KEY", "real", scope="unattached", domains=["keyed.test"])
    assert fetch(ready("open"), "a.test") == "unset"
    machines.create("shut", spec={"version": 1, "egress": ["none"], "secrets": ["KEY"]})
    machines.wait_until_ready("shut")
    assert (fetch("shut", "a.test"), fetch("shut", "keyed.test")) == ("", "real")
    machines.set_egress_allow("shut", ["*.a.test"])
    time.sleep(1)
    assert fetch("shut", "b.a.test").startswith("bxds_") and not fetch("shut", "b.test")


def status(name: str) -> None:
    print(machines.get(name).status, end="")


def ticking(name: str) -> None:
    sh(ready(name), "setsid sh -c 'while echo >> ticks; do sleep 0.02; done' > /dev/null 2>&1 &")


def lost_create(name: str) -> None:
    with refused("already_exists"):
        machines.create(name)


def through(url: str) -> None:
    os.environ["BOXD_BASE_URL"] = url
    assert not connect().machines.list()


def write_schema(path: str, change: str) -> None:
    schema = FileDescriptorSet()
    file = schema.file.add()
    file.ParseFromString(pb.DESCRIPTOR.serialized_pb)
    del file.service[0].method[5:]
    if change == "renumber":
        next(each for each in file.message_type if each.name == "GetVmRequest").field[0].number = 9
    with open(path, "wb") as output:
        output.write(schema.SerializeToString())


globals()[sys.argv[1]](*sys.argv[2:])
