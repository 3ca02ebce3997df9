"""Runs a job through ranq's gRPC API, prints its log, and reads its outputs."""

import json
import os
import sys
import uuid
from pathlib import Path

import grpc
from ranq.v1 import blobs_pb2, blobs_pb2_grpc, jobs_pb2, jobs_pb2_grpc

JOB_FILE = {
    "name": "from-python",
    "command": "echo hello from $RANQ_NODE; echo 42 > $RANQ_OUTPUT/answer.txt",
}


def open_channel() -> grpc.Channel:
    tls = grpc.ssl_channel_credentials(Path("ca.pem").read_bytes())
    bearer = grpc.access_token_call_credentials(os.environ["TOKEN"])
    return grpc.secure_channel(
        os.environ["SCHEDULER"],
        grpc.composite_channel_credentials(tls, bearer),
        options=[
            ("grpc.ssl_target_name_override", "ranq-scheduler"),
            ("grpc.max_receive_message_length", 16 << 20),
        ],
    )


def download(channel: grpc.Channel, job: int, file: blobs_pb2.File) -> bytes:
    whole = blobs_pb2.BlobRange(blob=blobs_pb2.Blob(sha256=file.sha256, size=file.size))
    request = blobs_pb2.DownloadRequest(job=job, ranges=[whole])
    replies = blobs_pb2_grpc.BlobsStub(channel).Download(request)
    return b"".join(piece.data for reply in replies for piece in reply.pieces)


def main() -> None:
    with open_channel() as channel:
        jobs = jobs_pb2_grpc.JobsStub(channel)
        job = jobs.SubmitJob(
            jobs_pb2.SubmitJobRequest(
                job_file=json.dumps(JOB_FILE), idempotency_key=str(uuid.uuid4())
            )
        )
        for chunk in jobs.ReadLogs(jobs_pb2.ReadLogsRequest(job=job.id, follow=True)):
            sys.stdout.buffer.write(chunk.data)
            sys.stdout.buffer.flush()
        *_, job = jobs.WatchJob(jobs_pb2.GetJobRequest(job=job.id))
        if job.state != jobs_pb2.JOB_STATE_SUCCEEDED:
            sys.exit(f"job {job.id} did not succeed: {job.reason}")
        for page in jobs.ListFiles(jobs_pb2.ListFilesRequest(job=job.id)):
            for file in page.files:
                if file.sha256:
                    print(os.fsdecode(file.path), download(channel, job.id, file))


if __name__ == "__main__":
    main()
