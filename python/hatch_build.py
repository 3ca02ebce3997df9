"""Generates ranq.v1 from the .proto files when the package is built.

protoc's own Python modules refuse any protobuf or grpcio that is older than protoc, and ML
environments often pin those. So protoc gives only the descriptors and the type stubs, and the
modules are written here.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# protoc leaves out the types of some arguments, such as one for a field that is named `from`.
LENIENT = "# mypy: allow-any-generics, allow-untyped-defs, allow-incomplete-defs\n"
MESSAGES = """\
# Generated from {source}.
from google.protobuf import descriptor_pool as _pool
from google.protobuf.internal import builder as _builder
{imports}

DESCRIPTOR = _pool.Default().AddSerializedFile({descriptor!r})
_builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
_builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
"""
SERVICES = """\
# Generated from {source}.
from __future__ import annotations

import grpc
{imports}
"""
STUB = """

class {service}Stub:
    def __init__(self, channel: grpc.Channel) -> None:
"""
METHOD = """\
        self.{name}: grpc.{Sends}{Gets}MultiCallable[{request}, {reply}] = channel.{sends}_{gets}(
            "/{service}/{name}", {request}.SerializeToString, {reply}.FromString
        )
"""


def module_of(source: str) -> str:
    return source.removesuffix(".proto").replace("/", ".") + "_pb2"


def imports_of(sources: list[str]) -> str:
    return "\n".join(f"import {module_of(source)}" for source in sources)


def services_of(file: FileDescriptorProto, classes: dict[str, str]) -> str:
    text = SERVICES.format(source=file.name, imports=imports_of([file.name, *file.dependency]))
    for service in file.service:
        text += STUB.format(service=service.name)
        for method in service.method:
            sends = "stream" if method.client_streaming else "unary"
            gets = "stream" if method.server_streaming else "unary"
            text += METHOD.format(
                service=f"{file.package}.{service.name}",
                name=method.name,
                request=classes[method.input_type],
                reply=classes[method.output_type],
                sends=sends,
                gets=gets,
                Sends=sends.title(),
                Gets=gets.title(),
            )
    return text


def generate(protos: Path, out: Path) -> None:
    """Fills out/ranq/v1."""
    sources = sorted(path.relative_to(protos).as_posix() for path in protos.glob("ranq/v1/*.proto"))
    if not sources:
        raise RuntimeError(f"{protos} has no .proto files; build from a whole checkout of ranq")
    with tempfile.TemporaryDirectory() as scratch:
        descriptors = Path(scratch, "descriptors")
        flags = ["-I.", "--include_imports", f"-o{descriptors}", f"--pyi_out={out}"]
        protoc = [sys.executable, "-m", "grpc_tools.protoc"]
        subprocess.run([*protoc, *flags, *sources], cwd=protos, check=True)
        files = FileDescriptorSet.FromString(descriptors.read_bytes()).file
    classes = {
        f".{file.package}.{message.name}": f"{module_of(file.name)}.{message.name}"
        for file in files
        for message in file.message_type
    }
    (out / "ranq/v1/__init__.py").touch()
    for file in (file for file in files if file.name in sources):
        stem = file.name.removesuffix(".proto")
        messages = MESSAGES.format(
            source=file.name,
            imports=imports_of(list(file.dependency)),
            descriptor=file.SerializeToString(),
        )
        (out / f"{stem}_pb2.py").write_text(messages)
        types = out / f"{stem}_pb2.pyi"
        types.write_text(LENIENT + types.read_text())
        if file.service:
            (out / f"{stem}_pb2_grpc.py").write_text(services_of(file, classes))


class GenerateStubs(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        # A source distribution carries its own copy.
        protos = root / "proto" if (root / "proto").exists() else root.parent / "proto"
        self.scratch = Path(tempfile.mkdtemp())
        if self.target_name == "sdist":
            build_data["force_include"][str(protos / "ranq")] = "proto/ranq"
        elif version == "editable":
            generate(protos, root / "src")
        else:
            generate(protos, self.scratch)
            build_data["force_include"][str(self.scratch / "ranq/v1")] = "ranq/v1"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.scratch)
