"""Jobs and tasks, as they stood when they were read."""

import json
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from ranq.v1 import jobs_pb2

STATES = {
    number: name.removeprefix("JOB_STATE_").lower()
    for name, number in jobs_pb2.JobState.items()
    if number
}


def _time(stamp: Timestamp) -> datetime:
    return stamp.ToDatetime(timezone.utc)


@dataclass(frozen=True)
class Job:
    id: int
    name: str
    state: str
    """queued, preparing, running, finishing, succeeded, failed or cancelled."""
    reason: str
    """Why it waits or how it ended, in words that may change."""
    exit_code: int | None
    """What `ranq wait` exits with. It is None until the job has ended."""
    user: str
    pool: str
    submitted_at: datetime = field(repr=False)
    started_at: datetime | None = field(repr=False)
    ended_at: datetime | None = field(repr=False)
    output_folder: str | None = field(repr=False)
    """With `output_to`, its $RANQ_OUTPUT as STORAGE/PATH."""
    metrics: dict[str, float] = field(repr=False)
    """The numbers in its $RANQ_OUTPUT/metrics.json."""
    proto: jobs_pb2.Job = field(repr=False)
    """All that the scheduler said of it, such as its attempts."""

    @property
    def spec(self) -> dict[str, Any]:
        """The job file, with its defaults. It is empty in a listing."""
        return dict(json.loads(self.proto.spec or "{}"))


@dataclass(frozen=True)
class Task:
    index: int
    state: str
    reason: str
    exit_code: int | None
    variables: dict[str, str]
    """Its sweep's values, or its file."""
    metrics: dict[str, float]
    """The numbers in its $RANQ_OUTPUT/metrics.json."""


def job_from(job: jobs_pb2.Job) -> Job:
    return Job(
        id=job.id,
        name=job.name,
        state=STATES.get(job.state, "unknown"),
        reason=job.reason,
        exit_code=job.exit_code if job.HasField("exit_code") else None,
        user=job.user,
        pool=job.pool,
        submitted_at=_time(job.submitted_at),
        started_at=_time(job.started_at) if job.HasField("started_at") else None,
        ended_at=_time(job.ended_at) if job.HasField("ended_at") else None,
        output_folder=job.output_folder or None,
        metrics=dict(job.metrics),
        proto=job,
    )


def task_from(task: jobs_pb2.Task) -> Task:
    return Task(
        index=task.index,
        state=STATES.get(task.state, "unknown"),
        reason=task.reason,
        exit_code=task.exit_code if task.HasField("exit_code") else None,
        variables=dict(task.variables),
        metrics=dict(task.metrics),
    )
