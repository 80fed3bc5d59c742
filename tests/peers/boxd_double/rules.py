"""What boxd accepts as a name, label, size or egress entry."""

import ipaddress
import re
from collections.abc import Mapping, Sequence

from grpc import StatusCode

GIB = 1 << 30
VCPUS = (1, 2, 4, 8)
DEFAULT_VCPU = 2
DNS_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"


class RefusalError(Exception):
    """Ends a call with a status, and with `reason` in the `x-boxd-error-reason` trailer."""

    def __init__(self, code: StatusCode, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason


def require(holds: object, message: str) -> None:
    if not holds:
        raise RefusalError(StatusCode.INVALID_ARGUMENT, message)


def check_name(name: str) -> None:
    require(re.fullmatch(DNS_LABEL, name), f"invalid name {name!r}")


def check_variable(name: str) -> None:
    require(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name), f"invalid variable name {name!r}")


def check_labels(labels: Mapping[str, str]) -> None:
    require(len(labels) <= 64, "at most 64 labels")
    for key, value in labels.items():
        shaped = re.fullmatch(r"[a-z0-9]([a-z0-9._/-]{0,61}[a-z0-9])?", key)
        require(shaped and not key.startswith("boxd/"), f"invalid label key {key!r}")
        control = re.search(r"[\x00-\x1f\x7f-\x9f]", value)
        require(len(value.encode()) <= 256 and not control, f"invalid value for label {key!r}")


def selects(selector: str, labels: Mapping[str, str]) -> bool:
    key, equals, value = selector.partition("=")
    return labels.get(key) == value if equals else key in labels


def vcpu_of(vcpu: int, memory_bytes: int) -> int:
    """Either dimension names a whole size."""
    for size in (DEFAULT_VCPU, *VCPUS):
        if vcpu in (0, size) and memory_bytes in (0, size * 4 * GIB):
            return size
    raise RefusalError(StatusCode.INVALID_ARGUMENT, "invalid size: use 1x4, 2x8, 4x16 or 8x32")


def vcpu_of_spec(size: str) -> int:
    sizes = {f"{vcpu}x{vcpu * 4}": vcpu for vcpu in VCPUS} | {"": DEFAULT_VCPU}
    require(size in sizes, f"invalid size {size!r}")
    return sizes[size]


def check_egress(entries: Sequence[str]) -> None:
    require(len(entries) <= 256, "at most 256 egress entries")
    if list(entries) == ["none"]:
        return
    for entry in entries:
        if network := _network(entry):
            valid = network.is_global
        else:
            host = re.fullmatch(rf"(\*\.)?({DNS_LABEL}\.)+{DNS_LABEL}", entry.lower())
            valid = bool(host) and not entry.rpartition(".")[2].isdigit()
        require(valid, f"invalid egress entry {entry!r}")


def covers(entry: str, host: str) -> bool:
    if network := _network(entry):
        address = _network(host)
        return address is not None and address.subnet_of(network)
    entry = entry.lower()
    return host.endswith(entry[1:]) if entry.startswith("*.") else host == entry


def _network(text: str) -> ipaddress.IPv4Network | None:
    try:
        return ipaddress.IPv4Network(text, strict=False)
    except ValueError:
        return None
