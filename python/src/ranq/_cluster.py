"""The package's one entry point."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import TypeVar

import grpc

from ranq._connection import Connection
from ranq._destination import Destination
from ranq._errors import Error, Invalid, JobFailed, NotFound, Timeout, TransferFailed, Unavailable
from ranq._fetch import Fetch
from ranq._job_file import Fields, StrPath, load_jobs
from ranq._logs import LogLine, read_logs
from ranq._model import STATES, Job, Task, job_from, task_from
from ranq._profile import find_profile, load_profile
from ranq._submit import submit
from ranq._token import parse_token
from ranq.v1 import jobs_pb2
from ranq.v1.jobs_pb2_grpc import JobsStub

T = TypeVar("T")

MOST_PROBLEMS_NAMED = 10


def _id_of(job: Job | int) -> int:
    if isinstance(job, Job):
        return job.id
    if not isinstance(job, int) or job < 0:
        raise Invalid(f"{job!r} is not a job; give a Job, or its id as an int")
    return job


def _utc(when: datetime | timedelta) -> datetime:
    if isinstance(when, timedelta):
        return datetime.now(timezone.utc) - when
    return when.astimezone(timezone.utc)


def _state_names(states: Iterable[str]) -> list[str]:
    names = []
    for state in states:
        if state not in STATES.values():
            raise Invalid(f"{state!r} is not a state; choose from {', '.join(STATES.values())}")
        names.append(f"JOB_STATE_{state.upper()}")
    return names


class Cluster:
    """A connection to a cluster, as one user. Threads may share it.

    With neither `token` nor `profile`, it is the cluster that the `ranq` command would use.
    `addresses` replace the token's, as for a tunnel. It connects on first use, and a call then
    waits up to `patience` seconds for a scheduler that has gone away.
    """

    def __init__(
        self,
        token: str | None = None,
        *,
        profile: StrPath | None = None,
        addresses: Sequence[str] = (),
        patience: float = 60,
    ) -> None:
        if token is not None and profile is not None:
            raise Invalid("give either `token` or `profile`, not both")
        path = None
        if token is None:
            path = find_profile() if profile is None else Path(profile)
            login, path = load_profile(path), path.absolute()
        else:
            login = parse_token(token)
        if addresses:
            listed = [addresses] if isinstance(addresses, str) else list(addresses)
            login = replace(login, addresses=listed)
        self._connection = Connection(login, patience, path)

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connection. The jobs go on."""
        self._connection.close()

    def submit(
        self, job: Fields | StrPath, *, folder: StrPath | None = None, key: str | None = None
    ) -> Job:
        """Queues one job, given as a job file's fields or as its path.

        The paths in `send` start from `folder`, or else from the job file's folder or the current
        one. A repeat with the same `key` returns the first job, and makes no second.
        """
        jobs, base = load_jobs([job] if isinstance(job, Mapping) else job)
        if len(jobs) != 1:
            raise Invalid(f"this is a list of {len(jobs)} jobs; use `submit_all`")
        return submit(self._connection, jobs, Path(folder or base), key)[0]

    def submit_all(
        self,
        jobs: Sequence[Fields] | StrPath,
        *,
        folder: StrPath | None = None,
        key: str | None = None,
    ) -> list[Job]:
        """Queues all of a list of jobs, or none. A job may name only those before it."""
        texts, base = load_jobs(jobs)
        return submit(self._connection, texts, Path(folder or base), key)

    def job(self, job: Job | int, *, task: int | None = None) -> Job:
        """How the job, or one of its tasks, stands now."""
        request = jobs_pb2.GetJobRequest(job=_id_of(job), task=task)
        return job_from(self.call(lambda it: JobsStub(it).GetJob(request)))

    def jobs(
        self,
        *,
        active: bool = False,
        name: str | None = None,
        user: str | None = None,
        state: str | Iterable[str] = (),
        pool: str | None = None,
        node: str | None = None,
        since: datetime | timedelta | None = None,
    ) -> Iterator[Job]:
        """The jobs that pass every filter, the newest first. They are read as you iterate.

        `since` is a time, or how long ago: the jobs had not ended by then.
        """
        if "" in (name, user, pool, node):
            raise Invalid("a filter is empty, and would match every job; pass None to leave it out")
        states = _state_names([state] if isinstance(state, str) else state)
        request = jobs_pb2.ListJobsRequest(
            only_active=active, name=name, user=user, states=states, pool=pool, node=node
        )
        if since is not None:
            request.since.FromDatetime(_utc(since))
        return self._jobs(request, any([name, user, states, pool, node, since is not None]))

    def _jobs(self, request: jobs_pb2.ListJobsRequest, has_filters: bool) -> Iterator[Job]:
        while True:
            page = self.call(lambda it: JobsStub(it).ListJobs(request))
            # It would list every job, and the caller might cancel them.
            if has_filters and not page.knows_filters:
                raise Error("the scheduler is too old for filters; an admin must upgrade it")
            yield from map(job_from, page.jobs)
            if not page.next_before:
                return
            request.before = page.next_before

    def tasks(
        self,
        job: Job | int,
        *,
        failed: bool = False,
        sort: str | None = None,
        descending: bool = False,
    ) -> Iterator[Task]:
        """The tasks of an array or a sweep that have started, in order of index.

        With `sort`, the lowest value of that metric comes first, and tasks without it last.
        """
        request = jobs_pb2.ListTasksRequest(
            job=_id_of(job), only_failed=failed, sort_by=sort, descending=descending
        )
        return self._tasks(request)

    def _tasks(self, request: jobs_pb2.ListTasksRequest) -> Iterator[Task]:
        while True:
            page = self.call(lambda it: JobsStub(it).ListTasks(request))
            yield from map(task_from, page.tasks)
            if not page.HasField("next_from"):
                return
            setattr(request, "from", page.next_from)

    def wait(self, job: Job | int, *, timeout: float | None = None, check: bool = False) -> Job:
        """Returns the job once it has ended, however long the scheduler is away meanwhile.

        With `check`, a job that did not succeed raises JobFailed.
        """
        request = jobs_pb2.GetJobRequest(job=_id_of(job))
        until = time.monotonic() + (math.inf if timeout is None else timeout)

        def watch(channel: grpc.Channel) -> Iterator[jobs_pb2.Job]:
            left = None if until == math.inf else max(0, until - time.monotonic())
            for change in JobsStub(channel).WatchJob(request, timeout=left):
                if change.HasField("exit_code"):
                    yield change
                    return
            raise Unavailable("the scheduler stopped")

        try:
            [ended] = map(job_from, self._connection.stream(watch, until))
        except (Timeout, Unavailable) as error:
            if isinstance(error, Unavailable) and time.monotonic() < until:
                raise
            text = f"job {request.job} was not seen to end in {timeout} s; wait again, or cancel it"
            raise Timeout(text) from error
        if check and ended.state != "succeeded":
            raise JobFailed(ended)
        return ended

    def cancel(self, job: Job | int) -> Job:
        """Starts to stop the job. One that has ended is left as it is."""
        request = jobs_pb2.CancelJobRequest(job=_id_of(job))
        return job_from(self.call(lambda it: JobsStub(it).CancelJob(request)))

    def logs(
        self,
        job: Job | int,
        *,
        follow: bool = False,
        rank: int | None = None,
        task: int | None = None,
        attempt: int | None = None,
        tail: int | None = None,
        since: datetime | timedelta | None = None,
    ) -> Iterator[LogLine]:
        """What the latest attempt has printed, in order of time.

        With `follow`, it goes on until the job ends. `tail` counts the lines of each stream.
        """
        if task is None and self.job(job).proto.HasField("tasks"):
            raise Invalid(f"job {_id_of(job)} has many tasks; choose one with `task=`")
        request = jobs_pb2.ReadLogsRequest(
            job=_id_of(job),
            task=task,
            attempt=attempt,
            rank=rank,
            follow=follow,
            later_attempts=follow and attempt is None,
            tail=tail,
            by_time=True,
        )
        if since is not None:
            request.since.FromDatetime(_utc(since))
        return read_logs(self._connection, request)

    def fetch(
        self,
        job: Job | int,
        to: StrPath | None = None,
        *,
        paths: Iterable[StrPath] = (),
        task: int | None = None,
        attempt: int | None = None,
    ) -> Path:
        """Fetches the outputs into a folder, as `ranq get` does, and returns that folder.

        `paths` are files, folders or patterns. Without `task`, each task of many goes in task-N/.
        """
        now = self.job(job, task=task)
        folder = Path(f"ranq-out/{now.id}" if to is None else to)
        wanted = list(map(os.fsencode, [paths] if isinstance(paths, str) else paths))
        places = {task or 0: ""}
        if now.proto.HasField("tasks"):
            tasks = self._tasks(jobs_pb2.ListTasksRequest(job=now.id, only_with_files=True))
            places = {it.index: f"task-{it.index}" for it in tasks}
        found, problems, absent = 0, list[str](), None
        for index, within in places.items():
            request = jobs_pb2.ListFilesRequest(
                job=now.id, task=index, attempt=attempt, paths=wanted
            )
            fetch = Fetch(self._connection, request, Destination(folder, within))
            try:
                found += fetch.run()
            except NotFound as error:
                # Only some of a sweep's tasks may have the paths.
                if not (within and wanted):
                    raise
                absent = error
            problems += (os.path.join(within, problem) for problem in fetch.problems)
        if problems:
            named = "\n  ".join(problems[:MOST_PROBLEMS_NAMED])
            raise TransferFailed(
                f"{len(problems)} could not be fetched, and the rest are in {folder}:\n  {named}"
            )
        if not found and (absent or now.exit_code is None):
            raise absent or NotFound(f"job {now.id} is {now.state} with no files yet; wait for it")
        return folder

    def call(self, work: Callable[[grpc.Channel], T]) -> T:
        """Makes any other call of the API, with the stubs in `ranq.v1`.

        `work` is called again after a break, so it must be safe to repeat.
        """
        return self._connection.call(work)
