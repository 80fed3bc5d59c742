"""The file calls, current and old."""

import sys
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path
from typing import Any

from boxd._generated import api_pb2 as pb
from grpc import StatusCode

from .execs import Process
from .org import Region
from .rules import RefusalError

PIECE = 1 << 20
PYTHON = "/opt/python/bin/python{}.{}".format(*sys.version_info)
AGENT = [PYTHON, "-I", "-S", "-c", Path(__file__).with_name("file_agent.py").read_text()]
FAILURES = {
    "ENOENT": (StatusCode.NOT_FOUND, "not_found"),
    "EACCES": (StatusCode.PERMISSION_DENIED, "permission_denied"),
    "EPERM": (StatusCode.PERMISSION_DENIED, "permission_denied"),
    "EEXIST": (StatusCode.ALREADY_EXISTS, "file_exists"),
    "EISDIR": (StatusCode.FAILED_PRECONDITION, "is_a_directory"),
    "ENOTDIR": (StatusCode.FAILED_PRECONDITION, "not_a_directory"),
    "ENOTEMPTY": (StatusCode.FAILED_PRECONDITION, "directory_not_empty"),
    "ELOOP": (StatusCode.FAILED_PRECONDITION, "symlink_loop"),
    "EROFS": (StatusCode.FAILED_PRECONDITION, "read_only"),
    "EBUSY": (StatusCode.FAILED_PRECONDITION, "busy"),
    "ENOSPC": (StatusCode.RESOURCE_EXHAUSTED, "no_space"),
    "ENAMETOOLONG": (StatusCode.INVALID_ARGUMENT, "name_too_long"),
    "not_a_regular_file": (StatusCode.FAILED_PRECONDITION, "not_a_regular_file"),
    "invalid_path": (StatusCode.INVALID_ARGUMENT, "invalid_path"),
    "size_mismatch": (StatusCode.INVALID_ARGUMENT, "size_mismatch"),
}


class Files(Region):
    async def FsWrite(
        self, first: pb.FsWriteChunk, rest: AsyncIterator[pb.FsWriteChunk]
    ) -> pb.FsWriteResponse:
        self._needs_new_agent(first)
        numbers = _optional(first, "mode"), _optional(first, "expected_size")
        size = int(await self._agent("write", first, numbers, rest))
        entry = pb.FsEntry(name=first.path.rpartition(b"/")[2], path=first.path, size=size)
        return pb.FsWriteResponse(bytes_written=size, entry=entry)

    async def FsRead(self, request: pb.FsReadRequest) -> AsyncGenerator[pb.FsReadChunk]:
        self._needs_new_agent(request)
        data = await self._agent("read", request, (request.offset, _optional(request, "length")))
        for start in range(0, len(data), PIECE):
            yield pb.FsReadChunk(data=data[start : start + PIECE])
        yield pb.FsReadChunk(eof=True, bytes_read=len(data))

    async def FsMkdir(self, request: pb.FsMkdirRequest) -> pb.FsMkdirResponse:
        self._needs_new_agent(request)
        await self._agent("mkdir", request, (_optional(request, "mode"), -1))
        return pb.FsMkdirResponse()

    async def FsRemove(self, request: pb.FsRemoveRequest) -> pb.FsRemoveResponse:
        self._needs_new_agent(request)
        await self._agent("remove", request, (int(request.recursive), -1))
        return pb.FsRemoveResponse()

    async def UploadFileStream(
        self, first: pb.UploadFileChunk, rest: AsyncIterator[pb.UploadFileChunk]
    ) -> pb.UploadFileResponse:
        size = int(await self._agent("write", first, (-1, first.total_size), rest))
        return pb.UploadFileResponse(bytes_written=size)

    async def DownloadFileStream(
        self, request: pb.DownloadFileRequest
    ) -> AsyncGenerator[pb.DownloadFileChunk]:
        data = await self._agent("read", request, (0, -1))
        yield pb.DownloadFileChunk(total_size=len(data), data=data[:PIECE])
        for start in range(PIECE, len(data), PIECE):
            yield pb.DownloadFileChunk(data=data[start : start + PIECE])

    async def DeletePath(self, request: pb.DeletePathRequest) -> pb.DeletePathResponse:
        await self._agent("remove", request, (1, -1))
        return pb.DeletePathResponse()

    def _needs_new_agent(self, request: Any) -> None:
        self.machine(request.vm_id)
        if self.org.old:
            message = "the machine's agent is too old for this call"
            raise RefusalError(StatusCode.FAILED_PRECONDITION, message, "agent_outdated")

    async def _agent(
        self,
        operation: str,
        header: Any,
        numbers: tuple[int, int],
        rest: AsyncIterator[Any] | None = None,
    ) -> bytes:
        machine = self.machine(header.vm_id)
        path = header.path.encode() if isinstance(header.path, str) else header.path
        if not path:
            raise RefusalError(StatusCode.INVALID_ARGUMENT, "the path is empty", "invalid_path")

        async def content() -> AsyncIterator[bytes]:
            if rest:
                yield header.data
                async for chunk in rest:
                    yield chunk.data

        output = {"stdout": bytearray(), "stderr": bytearray()}
        argv = [*AGENT, operation, path.hex(), *map(str, numbers)]
        async with Process(machine, argv, content()) as process:
            async for stream, data in process.output():
                output[stream] += data
        if process.exit_code:
            failure = output["stderr"].decode().strip()
            code, reason = FAILURES.get(failure, (StatusCode.INTERNAL, ""))
            message = f"{path.decode(errors='replace')}: {reason or failure}"
            raise RefusalError(code, message, reason)
        return bytes(output["stdout"])


def _optional(message: Any, name: str) -> int:
    return int(getattr(message, name)) if message.HasField(name) else -1
