"""What the gateway refuses. Where its versions differ, the strictest rule holds."""

import re
import shlex
from collections.abc import Mapping

from grpc import StatusCode
from shoreguard.client._proto import openshell_pb2 as pb


class RefusalError(Exception):
    """Ends an RPC with a status."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def require(holds: object, message: str, code: StatusCode = StatusCode.INVALID_ARGUMENT) -> None:
    if not holds:
        raise RefusalError(code, message)


def find[K, V](items: Mapping[K, V], key: K, kind: str) -> V:
    require(key in items, f"{kind} not found", StatusCode.NOT_FOUND)
    return items[key]


def check_name(name: str) -> None:
    require(len(name.encode()) <= 19, "name exceeds 19 bytes")
    require(re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name), "name is not a DNS label")


def check_environment(environment: Mapping[str, str]) -> None:
    for key, value in environment.items():
        require(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key), "env key is not an identifier")
        require(not key.startswith("OPENSHELL_"), "env key is reserved")
        _check_text(value, "env value")


def command_line(request: pb.ExecSandboxRequest) -> str:
    """What `bash -lc` is given."""
    require(request.command, "command is required")
    require(len(request.command) <= 1024, "command has over 1024 arguments")
    for argument in request.command:
        _check_text(argument, "argument")
    check_environment(request.environment)
    _check_text(request.workdir, "workdir")
    words = [f"{key}={shlex.quote(value)}" for key, value in sorted(request.environment.items())]
    line = " ".join([*words, shlex.join(request.command)])
    if request.workdir:
        line = f"cd {shlex.quote(request.workdir)} && {line}"
    require(len(line.encode()) <= 256 * 1024, "command exceeds 256 KiB")
    return line


def _check_text(text: str, what: str) -> None:
    require(len(text.encode()) <= 32 * 1024, f"{what} exceeds 32 KiB")
    require(not re.search(r"[\0\r\n]", text), f"{what} holds NUL, CR or LF")
