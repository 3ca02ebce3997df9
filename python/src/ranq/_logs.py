"""Reads a job's logs as lines. After a break it goes on from the byte where it stopped."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import grpc

from ranq._connection import Connection
from ranq.v1 import jobs_pb2
from ranq.v1.jobs_pb2_grpc import JobsStub

# A line that grows past this is broken, so that memory stays bounded.
LONGEST_LINE = 1 << 20
SOURCES = {jobs_pb2.LOG_SOURCE_PREP: "prep", jobs_pb2.LOG_SOURCE_RANK: "rank"}


@dataclass(frozen=True)
class LogLine:
    text: str
    """The line without its newline. Bytes that are not UTF-8 are replaced."""
    source: str
    """rank, prep or launcher."""
    rank: int | None
    stderr: bool
    node: str
    attempt: int

    def __str__(self) -> str:
        return self.text


@dataclass
class _Stream:
    position: jobs_pb2.LogPosition
    blank: LogLine
    unfinished: bytearray = field(default_factory=bytearray)

    def take(self, chunk: jobs_pb2.LogChunk) -> Iterator[LogLine]:
        self.position.offset = chunk.offset + len(chunk.data)
        if chunk.cut_bytes:
            yield from self.flush()
            yield replace(self.blank, text=f"[ranq: {chunk.cut_bytes} bytes of log were cut here]")
        *lines, self.unfinished = (self.unfinished + chunk.data).split(b"\n")
        for line in lines:
            yield replace(self.blank, text=line.decode(errors="replace"))
        if len(self.unfinished) > LONGEST_LINE:
            yield from self.flush()

    def flush(self) -> Iterator[LogLine]:
        line, self.unfinished = self.unfinished, bytearray()
        if line:
            yield replace(self.blank, text=line.decode(errors="replace"))


def _stream_of(chunk: jobs_pb2.LogChunk) -> _Stream:
    source = SOURCES.get(chunk.stream.source, "launcher")
    rank = chunk.stream.index if source == "rank" else None
    blank = LogLine("", source, rank, chunk.stream.stderr, chunk.node, chunk.attempt)
    return _Stream(jobs_pb2.LogPosition(stream=chunk.stream), blank)


def read_logs(connection: Connection, request: jobs_pb2.ReadLogsRequest) -> Iterator[LogLine]:
    streams: dict[tuple[int, int, bool], _Stream] = {}

    def read_rest(channel: grpc.Channel) -> Iterator[jobs_pb2.LogChunk]:
        del request.resume[:]
        request.resume.extend(stream.position for stream in streams.values())
        return JobsStub(channel).ReadLogs(request)

    def end_attempt() -> Iterator[LogLine]:
        for stream in streams.values():
            yield from stream.flush()
        streams.clear()

    for chunk in connection.stream(read_rest, until=math.inf if request.follow else None):
        if chunk.attempt != request.attempt:
            yield from end_attempt()
            if request.attempt:
                # All of a later attempt is new, even if it is read after a break.
                request.ClearField("tail")
            request.attempt = chunk.attempt
        key = chunk.stream.source, chunk.stream.index, chunk.stream.stderr
        if key not in streams:
            streams[key] = _stream_of(chunk)
        yield from streams[key].take(chunk)
    yield from end_attempt()
