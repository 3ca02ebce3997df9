"""Fetches the outputs of one task, from the scheduler, its nodes and its storage."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import grpc

from ranq._connection import Connection
from ranq._destination import Destination, Refused, stored_blob
from ranq._errors import Error, Unavailable
from ranq.v1.blobs_pb2 import FILE_KIND_FILE, BlobRange, DownloadRequest, File
from ranq.v1.blobs_pb2_grpc import BlobsStub
from ranq.v1.jobs_pb2 import ListFilesRequest
from ranq.v1.jobs_pb2_grpc import JobsStub
from ranq.v1.storage_pb2 import FileRange, Place, ReadFilesRequest
from ranq.v1.storage_pb2_grpc import StorageStub

FILES_PER_CALL = 1000


class _Piece(NamedTuple):
    data: bytes
    is_last: bool
    problem: str = ""


def _contents(pieces: Iterator[_Piece]) -> Iterator[bytes]:
    """Takes the pieces of the next file."""
    for piece in pieces:
        if piece.problem:
            raise Refused(piece.problem)
        yield piece.data
        if piece.is_last:
            return
    raise Unavailable("the download broke off")


class Fetch:
    def __init__(self, connection: Connection, request: ListFilesRequest, to: Destination) -> None:
        self._connection, self._request, self._to = connection, request, to
        self.problems: list[str] = []

    def run(self) -> int:
        """Fetches all that can be had, and returns how many entries there were."""
        files = self._list()
        if any(file.on_node for file in files):
            try:
                self._connection.call(lambda it: JobsStub(it).RetrieveFiles(self._request))
            except Error as error:
                self.problems.append(str(error))
            files = self._list()
        wanted = []
        for file in files:
            with self._noting_problems(file):
                if file.on_node:
                    raise Refused(f"it is still on node {file.node}")
                if file.kind != FILE_KIND_FILE:
                    self._to.add_folder_or_link(file)
                elif not self._to.has(file):
                    wanted.append(file)
        self._download(deque(it for it in wanted if not it.on_storage), self._read_blobs)
        self._download(deque(it for it in wanted if it.on_storage), self._read_storage)
        return len(files)

    @contextlib.contextmanager
    def _noting_problems(self, file: File) -> Iterator[None]:
        try:
            yield
        except (Refused, OSError) as why:
            text = getattr(why, "strerror", None) or why
            self.problems.append(f"{os.fsdecode(file.path)}: {text}")

    def _list(self) -> list[File]:
        pages = self._connection.call(lambda it: list(JobsStub(it).ListFiles(self._request)))
        return [file for page in pages for file in page.files]

    def _read_blobs(self, channel: grpc.Channel, files: list[File]) -> Iterator[_Piece]:
        ranges = [BlobRange(blob=stored_blob(file)) for file in files]
        request = DownloadRequest(job=self._request.job, ranges=ranges)
        for reply in BlobsStub(channel).Download(request):
            for it in reply.pieces:
                yield _Piece(it.data, it.offset + len(it.data) >= it.blob.size)

    def _read_storage(self, channel: grpc.Channel, files: list[File]) -> Iterator[_Piece]:
        place = Place(job=self._request.job, task=self._request.task)
        request = ReadFilesRequest(place=place, ranges=[FileRange(file=file) for file in files])
        for reply in StorageStub(channel).ReadFiles(request):
            for it in reply.pieces:
                yield _Piece(it.data, it.offset + len(it.data) >= it.file.size, it.problem)

    def _download(
        self, pending: deque[File], read: Callable[[grpc.Channel, list[File]], Iterator[_Piece]]
    ) -> None:
        def download_rest(channel: grpc.Channel) -> None:
            while batch := list(islice(pending, FILES_PER_CALL)):
                pieces = read(channel, batch)
                for file in batch:
                    problems = len(self.problems)
                    with self._noting_problems(file):
                        self._to.add_file(file, _contents(pieces))
                    pending.popleft()
                    # The stream may have stopped within that file, so the rest get a new one.
                    if len(self.problems) > problems:
                        break

        self._connection.call(download_rest)
