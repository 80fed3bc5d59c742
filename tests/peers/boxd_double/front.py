"""The public port: ends TLS, passes HTTP/2 on to gRPC and answers the key exchange itself."""

import asyncio
import contextlib
import json
import re
from dataclasses import dataclass

from .org import Org


@dataclass
class Front:
    org: Org
    grpc_port: int

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with (
            contextlib.closing(writer),
            contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError),
        ):
            start = await reader.readexactly(4)
            if start == b"PRI ":
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.grpc_port)
                far_writer.write(start)
                await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))
            elif start.isascii() and start[:3].isalpha():
                status, reply = await self._exchange(start, reader)
                body = json.dumps(reply)
                writer.write(
                    f"HTTP/1.1 {status}\r\nContent-Type: application/json\r\nConnection: close\r\n"
                    f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
                )

    async def _exchange(self, start: bytes, reader: asyncio.StreamReader) -> tuple[str, object]:
        head = start + await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"\r\ncontent-length: *(\d+)", head.lower())
        body = await reader.readexactly(int(length[1]) if length else 0)
        if not head.startswith(b"POST /api/v1/auth/token "):
            return "404 Not Found", {"error": "not found"}
        try:
            key = json.loads(body)["api_key"]
        except ValueError, KeyError, TypeError:
            return "400 Bad Request", {"error": "expected JSON with api_key"}
        if token := self.org.exchange(key):
            return "200 OK", token
        return "401 Unauthorized", {"error": "invalid API key"}


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    # HTTP/2 has no use for a half-closed connection.
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 18):
            writer.write(data)
            await writer.drain()
