"""A jail's only way out: an HTTP and CONNECT proxy that reaches nothing but the host's loopback."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

HOP_HEADERS = ("connection:", "keep-alive:", "proxy-")


@dataclass
class Egress:
    """`allowed` judges a host and port. `rewrite` edits each header line of plain HTTP."""

    allowed: Callable[[str, int], bool]
    rewrite: Callable[[str], str] = str

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            try:
                await self._forward(reader, writer)
            except ValueError, asyncio.LimitOverrunError:
                await _refuse(reader, writer, "400 Bad Request")

    async def _forward(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        start, *headers = await _read_head(reader)
        method, target, version = start.split(" ")
        tunnel = method == "CONNECT"
        url = urlsplit(f"//{target}" if tunnel else target)
        host, port = url.hostname or "", url.port or (443 if tunnel else 80)
        if not host:
            raise ValueError(target)
        if not self.allowed(host, port):
            return await _refuse(reader, writer, "403 Forbidden")
        if not host.endswith(".test"):
            return await _refuse(reader, writer, "502 Bad Gateway")
        try:
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        except OSError:
            return await _refuse(reader, writer, "502 Bad Gateway")

        if tunnel:
            writer.write(b"HTTP/1.1 200 Connection Established\r\n\r\n")
        else:
            path = (url.path or "/") + (f"?{url.query}" if url.query else "")
            far_writer.write(
                _last_head(f"{method} {path} {version}", [*map(self.rewrite, headers)])
            )
        upload = asyncio.create_task(_copy(reader, far_writer))
        try:
            while not tunnel:
                start, *headers = await _read_head(far_reader)
                if start.split(" ")[1] != "100":
                    writer.write(_last_head(start, headers))
                    break
                writer.write(f"{start}\r\n\r\n".encode("latin-1"))
            await _copy(far_reader, writer)
        finally:
            upload.cancel()
            far_writer.close()


async def _read_head(reader: asyncio.StreamReader) -> list[str]:
    return (await reader.readuntil(b"\r\n\r\n"))[:-4].decode("latin-1").split("\r\n")


def _last_head(start: str, headers: list[str]) -> bytes:
    """One request a connection, so that each is judged."""
    kept = [line for line in headers if not line.lower().startswith(HOP_HEADERS)]
    return "\r\n".join([start, *kept, "Connection: close", "", ""]).encode("latin-1")


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except OSError:
        writer.close()


async def _refuse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, status: str) -> None:
    writer.write(_last_head(f"HTTP/1.1 {status}", ["Content-Length: 0"]))
    writer.write_eof()
    # Closing on an unread body would reset the connection and lose the answer.
    while await reader.read(65536):
        pass
