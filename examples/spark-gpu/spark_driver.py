"""Stages rows with Spark, has ranq train on them, and scores the model with Spark."""

import argparse
import hashlib
import json
import sys
import uuid
from pathlib import Path

import grpc
from pyspark.sql import Column, DataFrame, Row, SparkSession, functions
from ranq.v1 import blobs_pb2, blobs_pb2_grpc, jobs_pb2, jobs_pb2_grpc

TRAINER = Path(__file__).with_name("fit_points.py")


def connect(scheduler: str, ca: Path, token: str) -> grpc.Channel:
    credentials = grpc.composite_channel_credentials(
        grpc.ssl_channel_credentials(ca.read_bytes()), grpc.access_token_call_credentials(token)
    )
    return grpc.secure_channel(scheduler, credentials)


def piece_of(data: bytes) -> blobs_pb2.Piece:
    blob = blobs_pb2.Blob(sha256=hashlib.sha256(data).hexdigest(), size=len(data))
    return blobs_pb2.Piece(blob=blob, data=data)


def send(channel: grpc.Channel, path: Path) -> blobs_pb2.Blob:
    """Uploads a working folder that holds one small file."""
    contents = piece_of(path.read_bytes())
    file = blobs_pb2.File(
        path=path.name.encode(), size=contents.blob.size, sha256=contents.blob.sha256, mode=0o644
    )
    manifest = piece_of(blobs_pb2.Manifest(files=[file]).SerializeToString())
    request = blobs_pb2.UploadRequest(pieces=[contents, manifest])
    blobs_pb2_grpc.BlobsStub(channel).Upload(iter([request]))
    return manifest.blob


def train(channel: grpc.Channel, pool: str, folder: str) -> str:
    """Returns the folder that holds the model. Both folders are STORAGE/PATH."""
    job_file = {
        "name": "spark-gpu",
        "pool": pool,
        "gpus": 1,
        "command": ["python", TRAINER.name],
        "mounts": {"rows": f"{folder}/rows:ro"},
        "output_to": f"{folder}/models",
        "time_limit": "30m",
    }
    jobs = jobs_pb2_grpc.JobsStub(channel)
    job = jobs.SubmitJob(
        jobs_pb2.SubmitJobRequest(job_file=json.dumps(job_file), inputs=send(channel, TRAINER))
    )
    print(f"submitted job {job.id}", flush=True)
    job = wait(jobs, job.id)
    for chunk in jobs.ReadLogs(jobs_pb2.ReadLogsRequest(job=job.id)):
        sys.stdout.buffer.write(chunk.data)
    if job.state != jobs_pb2.JOB_STATE_SUCCEEDED:
        sys.exit(f"job {job.id} did not succeed: {job.reason}")
    return job.output_folder


def wait(jobs: jobs_pb2_grpc.JobsStub, job_id: int) -> jobs_pb2.Job:
    while True:
        try:
            for job in jobs.WatchJob(jobs_pb2.GetJobRequest(job=job_id), wait_for_ready=True):
                if job.HasField("exit_code"):
                    return job
        except grpc.RpcError as error:
            # The job outlives a restart of the scheduler.
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise


def make_points(spark: SparkSession, count: int, seed: int) -> DataFrame:
    """Stands for your own table: points of a square, and whether each is in a circle."""
    points = spark.range(count, numPartitions=4).select(
        (functions.rand(seed) * 2 - 1).alias("x"), (functions.rand(seed + 100) * 2 - 1).alias("y")
    )
    return points.withColumn("inside", functions.hypot("x", "y") < 0.8)


def predict(model: Row) -> Column:
    x, y, zero = functions.col("x"), functions.col("y"), functions.lit(0.0)
    score = functions.lit(model.bias)
    for unit in model.units:
        score += functions.greatest(x * unit.x + y * unit.y + unit.bias, zero) * unit.weight
    return score > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheduler", required=True, help="HOST:PORT")
    parser.add_argument("--ca", required=True, type=Path, help="the scheduler's ca.pem")
    parser.add_argument("--token-file", required=True, type=Path, help="holds a login token")
    parser.add_argument("--storage", required=True, help="the name of a storage in ranq")
    parser.add_argument("--url", required=True, help="the same folder, as Spark knows it")
    parser.add_argument("--pool", default="gpu")
    parser.add_argument("--rows", type=int, default=4000)
    args = parser.parse_args()
    channel = connect(args.scheduler, args.ca, args.token_file.read_text().strip())
    spark = SparkSession.builder.appName("spark-gpu").getOrCreate()

    # The executors write straight to the storage, so the VM can stay off meanwhile.
    run = f"run-{uuid.uuid4().hex[:8]}"
    make_points(spark, args.rows, seed=1).write.json(f"{args.url}/{run}/rows")

    with channel:
        folder = train(channel, args.pool, f"{args.storage}/{run}")

    model_url = f"{args.url}{folder.removeprefix(args.storage)}/model.json"
    model = spark.read.json(model_url).collect()[0]
    unseen = make_points(spark, 1000, seed=1000)
    right = unseen.where(predict(model) == functions.col("inside")).count()
    print(f"model: {model_url}")
    print(f"accuracy: {right / unseen.count():.3f}")
    spark.stop()


if __name__ == "__main__":
    main()
