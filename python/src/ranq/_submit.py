"""Uploads what jobs send, and queues all of them or none."""

import uuid
import warnings
from pathlib import Path

import grpc

from ranq._connection import Connection
from ranq._errors import Error
from ranq._job_file import JobText
from ranq._model import Job, job_from
from ranq._send import send
from ranq.v1.jobs_pb2 import SubmitJobRequest, SubmitJobsRequest
from ranq.v1.jobs_pb2_grpc import JobsStub


def submit(connection: Connection, jobs: list[JobText], base: Path, key: str | None) -> list[Job]:
    if not jobs:
        return []
    # The keys make a repeat harmless when an answer was lost.
    key = key or uuid.uuid4().hex
    keys = [key, *(f"{key}/{at}" for at in range(1, len(jobs)))]
    # The jobs of a list often send the same files.
    sends = {job.send for job in jobs if job.send}

    def upload_and_queue() -> list[Job]:
        sent = {entries: send(connection, base, entries) for entries in sends}
        parts = [
            SubmitJobsRequest(
                job=SubmitJobRequest(
                    job_file=it.text, idempotency_key=key, inputs=sent.get(it.send)
                )
            )
            for it, key in zip(jobs, keys, strict=True)
        ]
        parts[-1].is_last = True
        return connection.call(lambda it: list(map(job_from, JobsStub(it).SubmitJobs(iter(parts)))))

    try:
        queued = upload_and_queue()
    except Error as error:
        # A `ranq rm` may just have taken files that a job shares with an old one.
        if not sends or error.code != grpc.StatusCode.FAILED_PRECONDITION:
            raise
        queued = upload_and_queue()
    for warning in (warning for job in queued for warning in job.proto.warnings):
        warnings.warn(warning, stacklevel=3)
    return queued
