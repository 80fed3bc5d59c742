"""Requests, replies, and the forms in which the clouds send a model's answer."""

import base64
import json
import struct
import zlib
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit


@dataclass
class Call:
    method: str
    target: str
    headers: dict[str, str]
    body: bytes

    @property
    def host(self) -> str:
        return self.headers["host"]

    @property
    def path(self) -> str:
        return urlsplit(self.target).path


class Reply(Exception):
    """Raised to refuse a call."""

    def __init__(self, status: int, body: Any, headers: dict[str, str] | None = None) -> None:
        self.status = status
        self.body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.headers = {"content-type": "application/json", **(headers or {})}


def frame(payload: Any, kind: str = "event", name: str = "chunk") -> bytes:
    """One message of AWS's event stream."""
    fields = {":message-type": kind, f":{kind}-type": name, ":content-type": "application/json"}
    headers = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for key, value in fields.items()
    )
    body = headers + json.dumps(payload).encode()
    prelude = struct.pack(">II", len(body) + 16, len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + body
    return message + struct.pack(">I", zlib.crc32(message))


def in_frames(stream: bytes) -> Reply:
    events = [line[6:] for line in stream.splitlines() if line.startswith(b"data: ")]
    frames = [frame({"bytes": base64.b64encode(it).decode(), "p": "abcd"}) for it in events]
    return Reply(200, b"".join(frames), {"content-type": "application/vnd.amazon.eventstream"})
