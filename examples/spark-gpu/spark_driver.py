"""Stages rows with Spark, has ranq train on them, and scores the model with Spark."""

import argparse
import uuid
from pathlib import Path

import ranq
from pyspark.sql import Column, DataFrame, Row, SparkSession, functions

TRAINER = Path(__file__).with_name("fit_points.py")


def train(cluster: ranq.Cluster, pool: str, folder: str) -> str:
    """Returns the folder that holds the model. Both folders are STORAGE/PATH."""
    fields = {
        "name": "spark-gpu",
        "pool": pool,
        "gpus": 1,
        "send": TRAINER.name,
        "command": ["python", TRAINER.name],
        "mounts": {"rows": f"{folder}/rows:ro"},
        "output_to": f"{folder}/models",
        "time_limit": "30m",
    }
    job = cluster.submit(fields, folder=TRAINER.parent)
    print(f"submitted job {job.id}", flush=True)
    for line in cluster.logs(job, follow=True):
        print(line, flush=True)
    return str(cluster.wait(job, check=True).output_folder)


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
    parser.add_argument("--token-file", type=Path, help="a login token [default: your login]")
    parser.add_argument("--storage", required=True, help="the name of a storage in ranq")
    parser.add_argument("--url", required=True, help="the same folder, as Spark knows it")
    parser.add_argument("--pool", default="gpu")
    parser.add_argument("--rows", type=int, default=4000)
    args = parser.parse_args()
    cluster = ranq.Cluster(args.token_file.read_text() if args.token_file else None)
    spark = SparkSession.builder.appName("spark-gpu").getOrCreate()

    # The executors write straight to the storage, so the VM can stay off meanwhile.
    run = f"run-{uuid.uuid4().hex[:8]}"
    make_points(spark, args.rows, seed=1).write.json(f"{args.url}/{run}/rows")

    with cluster:
        folder = train(cluster, args.pool, f"{args.storage}/{run}")

    model_url = f"{args.url}{folder.removeprefix(args.storage)}/model.json"
    model = spark.read.json(model_url).collect()[0]
    unseen = make_points(spark, 1000, seed=1000)
    right = unseen.where(predict(model) == functions.col("inside")).count()
    print(f"model: {model_url}")
    print(f"accuracy: {right / unseen.count():.3f}")
    spark.stop()


if __name__ == "__main__":
    main()
