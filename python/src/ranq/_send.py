"""Gathers the files that a job's `send` names, and uploads those that the scheduler lacks."""

import hashlib
import io
import os
import stat
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

import grpc

from ranq._connection import Connection
from ranq._errors import Invalid, TransferFailed
from ranq._select import select
from ranq.v1.blobs_pb2 import (
    FILE_KIND_FOLDER,
    FILE_KIND_LINK,
    Blob,
    BlobRange,
    File,
    FindMissingRequest,
    Manifest,
    Piece,
    UploadRequest,
)
from ranq.v1.blobs_pb2_grpc import BlobsStub

PIECE_BYTES = 1 << 20
# Each piece is charged this much, which bounds the number of files in a message.
PIECE_COST = 4 << 10
BLOBS_PER_CALL = 4096

# By SHA-256: the blob, and where its contents are.
Sources = dict[str, tuple[Blob, Path | bytes]]


def blob_of(path: Path) -> Blob:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while data := file.read(PIECE_BYTES):
            digest.update(data)
        return Blob(sha256=digest.hexdigest(), size=file.tell())


def _resolve(base: Path, entry: str) -> tuple[Path, PurePath]:
    """The real path that an entry names, and where it lands in the working folder."""
    given = Path(entry).expanduser() if entry.startswith("~/") else Path(entry)
    if not entry or not (base / given).exists():
        has_pattern = "*" in entry or "?" in entry
        hint = "; patterns are not expanded, so name the folder" if has_pattern else ""
        raise Invalid(f"cannot send {entry!r}: there is no such file in {base}{hint}")
    is_outside = given.is_absolute() or ".." in given.parts
    last_name = "" if given.name == ".." else given.name
    return (base / given).resolve(), PurePath(last_name if is_outside else given)


def _places(base: Path, entries: Iterable[str]) -> dict[PurePath, Path]:
    places: dict[PurePath, Path] = {}
    for entry in entries:
        root, root_place = _resolve(base, entry)
        for real in select(base, root):
            place = root_place / real.relative_to(root)
            earlier = places.setdefault(place, real)
            # A link that is named outright is followed, and replaces the link itself.
            if earlier.is_symlink():
                places[place] = real
            elif not (earlier == real or real.is_symlink() or (earlier.is_dir() and real.is_dir())):
                raise Invalid(f"{earlier} and {real} would both be sent as {place}; send one")
    places.pop(PurePath(), None)
    return places


def _gather(base: Path, entries: Iterable[str]) -> tuple[Manifest, Sources]:
    manifest, sources = Manifest(), Sources()
    for place, real in sorted(_places(base, entries).items()):
        found = real.lstat()
        file = File(
            path=os.fsencode(place.as_posix()),
            mode=found.st_mode & 0o777,
            modified_unix_ns=found.st_mtime_ns,
        )
        if stat.S_ISDIR(found.st_mode):
            file.kind = FILE_KIND_FOLDER
        elif stat.S_ISLNK(found.st_mode):
            file.kind, file.link_target = FILE_KIND_LINK, os.fsencode(os.readlink(real))
        elif stat.S_ISREG(found.st_mode):
            blob = blob_of(real)
            file.sha256, file.size = blob.sha256, blob.size
            sources[blob.sha256] = blob, real
        else:
            warnings.warn(f"{real} is not sent: it is a socket, pipe or device", stacklevel=1)
            continue
        manifest.files.append(file)
    return manifest, sources


def _pieces(wanted: BlobRange, source: Path | bytes) -> Iterator[Piece]:
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        for offset in range(wanted.offset, wanted.blob.size, PIECE_BYTES) or [wanted.offset]:
            file.seek(offset)
            length = min(PIECE_BYTES, wanted.blob.size - offset)
            if len(data := file.read(length)) < length:
                raise OSError(f"{source!s} became shorter while it was sent")
            yield Piece(blob=wanted.blob, offset=offset, data=data)


def _upload(stub: BlobsStub, missing: Iterable[BlobRange], sources: Sources) -> None:
    # grpcio reads the requests in a thread of its own, and would hide an exception from there.
    failures: list[OSError] = []

    def requests() -> Iterator[UploadRequest]:
        request, cost = UploadRequest(), 0
        try:
            for wanted in missing:
                for piece in _pieces(wanted, sources[wanted.blob.sha256][1]):
                    request.pieces.append(piece)
                    if (cost := cost + len(piece.data) + PIECE_COST) >= PIECE_BYTES:
                        yield request
                        request, cost = UploadRequest(), 0
        except OSError as error:
            failures.append(error)
        yield request

    try:
        stub.Upload(requests())
    finally:
        if failures:
            raise TransferFailed(f"cannot send the files: {failures[0]}; submit the job again")


def send(connection: Connection, base: Path, entries: Iterable[str]) -> Blob:
    """Returns the blob of the manifest. After a break it goes on from what has arrived."""
    try:
        manifest, sources = _gather(base.resolve(), entries)
    except OSError as error:
        raise Invalid(
            f"cannot send {error.filename}: {error.strerror}; "
            "make it readable, or list it in .gitignore"
        ) from error
    listing = manifest.SerializeToString()
    name = Blob(sha256=hashlib.sha256(listing).hexdigest(), size=len(listing))
    sources[name.sha256] = name, listing
    blobs = [blob for blob, _ in sources.values()]

    def upload_missing(channel: grpc.Channel) -> None:
        stub = BlobsStub(channel)
        for start in range(0, len(blobs), BLOBS_PER_CALL):
            request = FindMissingRequest(blobs=blobs[start : start + BLOBS_PER_CALL])
            if missing := stub.FindMissing(request).missing:
                _upload(stub, missing, sources)

    connection.call(upload_missing)
    return name
