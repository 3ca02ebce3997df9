"""The folder that outputs are fetched into. Nothing is written outside it, or left half written."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from ranq._send import blob_of
from ranq.v1.blobs_pb2 import FILE_KIND_FOLDER, Blob, Extent, File


class Refused(Exception):
    """One file cannot be fetched, and the others still can."""


def stored_blob(file: File) -> Blob:
    """The blob of a sparse file has only its extents."""
    return Blob(sha256=file.sha256, size=sum(it.size for it in file.extents) or file.size)


def _spread(out: BinaryIO, contents: Iterable[bytes], extents: Iterable[Extent]) -> str:
    """Writes the contents into the extents, and returns their SHA-256."""
    digest, pending, room = hashlib.sha256(), iter(extents), 0
    for data in contents:
        digest.update(data)
        rest = memoryview(data)
        while rest:
            if room == 0:
                if (extent := next(pending, None)) is None:
                    raise Refused("it is longer than was listed")
                out.seek(extent.offset)
                room = extent.size
            written = out.write(rest[:room])
            rest, room = rest[written:], room - written
    if room or any(extent.size for extent in pending):
        raise Refused("it is shorter than was listed")
    return digest.hexdigest()


class Destination:
    def __init__(self, root: Path, within: str = "") -> None:
        self._root, self._within = root.resolve(), within

    def _path_of(self, file: File) -> Path:
        """Its folder is made, and has no link in its path."""
        name = os.fsdecode(file.path)
        path = self._root / self._within / name
        folder = Path(os.path.realpath(path.parent))
        if {"", ".", ".."} & set(name.split("/")) or not folder.is_relative_to(self._root):
            raise Refused("the path leads out of the folder")
        folder.mkdir(parents=True, exist_ok=True)
        return folder / path.name

    def has(self, file: File) -> bool:
        path = self._path_of(file)
        return (
            bool(file.sha256)
            and not path.is_symlink()
            and path.is_file()
            and path.stat().st_size == file.size
            and blob_of(path).sha256 == file.sha256
        )

    def add_folder_or_link(self, file: File) -> None:
        path = self._path_of(file)
        if file.kind == FILE_KIND_FOLDER:
            path.mkdir(exist_ok=True)
            return
        target = PurePosixPath(os.fsdecode(file.link_target))
        ups = target.parts.count("..")
        # A `..` after a name is refused, since that name may itself be a link.
        if (
            target.is_absolute()
            or ".." in target.parts[ups:]
            or ups >= len(path.relative_to(self._root).parts)
        ):
            raise Refused("it is a link that leads out")
        if path.is_symlink():
            path.unlink()
        path.symlink_to(target)

    def add_file(self, file: File, contents: Iterable[bytes]) -> None:
        path = self._path_of(file)
        partial = path.with_name(f".ranq-partial-{uuid.uuid4().hex}")
        try:
            with partial.open("xb") as out:
                digest = _spread(out, contents, file.extents or [Extent(size=file.size)])
                out.truncate(file.size)
            # Files on storage have no checksum.
            if not file.on_storage and digest != file.sha256:
                raise Refused("it does not match its SHA-256")
            # Some file systems keep neither, and the contents are what matters.
            with contextlib.suppress(OSError):
                partial.chmod(file.mode & 0o777 | 0o400)
                if file.modified_unix_ns > 0:
                    os.utime(partial, ns=(file.modified_unix_ns, file.modified_unix_ns))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
