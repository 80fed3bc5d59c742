"""Prints how the `FileDescriptorSet` on stdin differs from the SDK's schema, a line each."""

import sys
from collections.abc import Iterator
from typing import Any

from boxd._generated import api_pb2
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

FIELD = ("number", "type", "type_name", "label", "proto3_optional")
METHOD = ("input_type", "output_type", "client_streaming", "server_streaming")

type Entry = tuple[str, dict[str, object]]


def entries(file: Any) -> Iterator[Entry]:
    """Each declaration's full name, with what must match."""
    yield from _types(file.package, file.message_type, file.enum_type)
    for service in file.service:
        yield from _members(f"{file.package}.{service.name}", service.method, METHOD)


def _types(scope: str, messages: Any, enums: Any) -> Iterator[Entry]:
    for message in messages:
        name = f"{scope}.{message.name}"
        yield from _members(name, message.field, FIELD)
        yield from _types(name, message.nested_type, message.enum_type)
    for enum in enums:
        yield from _members(f"{scope}.{enum.name}", enum.value, ("number",))


def _members(owner: str, members: Any, keys: tuple[str, ...]) -> Iterator[Entry]:
    yield owner, {}
    for member in members:
        yield f"{owner}.{member.name}", {key: getattr(member, key) for key in keys}


official = dict(entries(FileDescriptorProto.FromString(api_pb2.DESCRIPTOR.serialized_pb)))
files = FileDescriptorSet.FromString(sys.stdin.buffer.read()).file
ours = [entry for file in files for entry in entries(file)]
if not ours:
    print("the descriptor set declares nothing")
for name, facts in ours:
    if name not in official:
        print(f"{name}: not in the SDK")
        continue
    for key, value in facts.items():
        if value != official[name].get(key):
            print(f"{name}: {key} is {value}, the SDK has {official[name].get(key)}")
