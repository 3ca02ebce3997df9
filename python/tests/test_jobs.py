import pickle
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import ranq
from ranq.v1.jobs_pb2 import ListTasksRequest

NEVER_STARTS = {"command": "true", "gpus": 64}
pytestmark = pytest.mark.filterwarnings("ignore:.*GPU")


def test_a_failed_job_tells_why(cluster):
    job = cluster.submit({"name": "bad", "command": "echo no data >&2; exit 3"})
    ended = cluster.wait(job.id)
    assert (ended.state, ended.exit_code, ended.user) == ("failed", 3, "admin")
    assert ended.submitted_at <= ended.started_at <= ended.ended_at
    with pytest.raises(ranq.JobFailed, match=r"\(bad\) did not succeed: .*3.*\n  no data") as error:
        cluster.wait(job, check=True)
    assert pickle.loads(pickle.dumps(error.value)).job.id == job.id


def test_a_wait_times_out_and_a_cancel_ends_the_job(cluster):
    job = cluster.submit(NEVER_STARTS)
    with pytest.raises(TimeoutError, match=f"job {job.id} was not seen to end"):
        cluster.wait(job, timeout=0.05)
    with pytest.raises(ranq.NotFound, match="is queued with no files yet"):
        cluster.fetch(job)
    assert job.id in [it.id for it in cluster.jobs(active=True)]
    cluster.cancel(job)
    assert cluster.wait(job).state == "cancelled"
    assert job.id not in [it.id for it in cluster.jobs(active=True)]


@pytest.mark.parametrize(
    ("job", "saying"),
    [
        ({"comand": "true"}, "unknown field `comand`"),
        ({"command": "true", "env": {"A": object()}}, "cannot write the job as JSON"),
        ({"command": "true", "send": "*.py"}, "patterns are not expanded"),
        ("command: true", "give the job's fields as a dict"),
        ("absent.yaml", "cannot read absent.yaml"),
        ([NEVER_STARTS] * 2, "use `submit_all`"),
    ],
)
def test_a_mistake_in_a_job_is_named(cluster, job, saying):
    with pytest.raises(ranq.Invalid, match=saying):
        cluster.submit(job)


def test_a_slurm_script_is_left_to_the_command(cluster, tmp_path):
    (tmp_path / "a.sbatch").write_text("#!/bin/sh\n#SBATCH -N2\nsrun hostname\n")
    with pytest.raises(ranq.Invalid, match="is a Slurm script"):
        cluster.submit(tmp_path / "a.sbatch")


def test_what_is_not_there_is_named(cluster, run):
    with pytest.raises(ranq.NotFound, match="no job 999999"):
        cluster.wait(999999)
    with pytest.raises(ranq.Invalid, match="'1' is not a job"):
        cluster.job("1")
    with pytest.raises(ranq.NotFound, match="has no rank 4"):
        list(cluster.logs(run("true"), rank=4))


def test_a_key_makes_a_repeat_harmless_and_a_job_stands_for_its_id(cluster, run):
    first, second = (cluster.submit({"command": "true"}, key="nightly") for _ in range(2))
    assert first.id == second.id
    assert run("true", after=[first]).spec["after"] == [first.id]


def test_a_file_means_what_it_means_to_the_command(cluster, shell):
    Path("in").mkdir()
    Path("in/note").write_text("sent")
    Path("in/jobs.yaml").write_text(
        """
- &first
  name: first
  send: note
  time_limit: 1:30:00
  env: {A: no, B: 1e-3, C: 010, D: "\U0001f600"}
  command: |
    cat note
    echo " $A $B $C $D"
- <<: *first
  name: second
  needs: [first]
"""
    )
    ours = cluster.submit_all("in/jobs.yaml")
    theirs = [cluster.job(int(it)) for it in shell("ranq submit in/jobs.yaml").split()]
    assert [it.name for it in ours] == ["first", "second"]
    assert ours[0].spec == theirs[0].spec
    assert [it.text for it in cluster.logs(ours[1], follow=True)] == ["sent no 1e-3 010 \U0001f600"]
    Path("in/job.json").write_text('{\n\t"command": "cat note",\n\t"send": ["note"]\n}')
    assert list(map(str, cluster.logs(cluster.submit("in/job.json"), follow=True))) == ["sent"]


def test_a_list_is_queued_whole_or_not_at_all_and_listed_over_pages(cluster):
    newest = cluster.cancel(cluster.submit(NEVER_STARTS))
    with pytest.raises(ranq.Invalid):
        cluster.submit_all([NEVER_STARTS, {"command": "true", "nodes": 0}])
    assert next(cluster.jobs()).id == newest.id
    with pytest.raises(ranq.Invalid, match="a filter is empty"):
        cluster.jobs(name="")
    head = {**NEVER_STARTS, "name": "head"}
    jobs = cluster.submit_all([head, *[{**NEVER_STARTS, "needs": ["head"]}] * 1000])
    cluster.cancel(jobs[0])
    assert [it.id for it in cluster.jobs()] == list(range(jobs[-1].id, 0, -1))


def test_logs_come_as_whole_lines_of_each_rank_and_attempt(cluster):
    command = r"seq 60000; printf 'é\377 %s' $RANQ_ATTEMPT >&2; [ $RANQ_ATTEMPT = 2 ]"
    job = cluster.submit({"command": command, "prep": "echo ready", "retries": 1})
    lines = list(cluster.logs(job, follow=True))
    assert [(it.text, it.attempt) for it in lines if it.stderr] == [
        ("é\ufffd 1", 1),
        ("é\ufffd 2", 2),
    ]
    assert [(it.text, it.rank) for it in lines if it.source == "prep"] == [("ready", None)] * 2
    first = [it.text for it in cluster.logs(job, rank=0, attempt=1) if not it.stderr]
    assert first == [str(number) for number in range(1, 60001)]
    last = cluster.logs(job, rank=0, tail=2)
    assert [it.text for it in last if not it.stderr] == ["59999", "60000"]
    assert list(cluster.logs(job, since=datetime.now() + timedelta(hours=1))) == []


def test_a_sweeps_tasks_have_their_values_and_logs(cluster):
    job = cluster.wait(
        cluster.submit({"command": "echo $LR; [ $LR = 1 ]", "sweep": {"LR": [1, 2]}})
    )
    assert [(it.variables, it.state) for it in cluster.tasks(job)] == [
        ({"LR": "1"}, "succeeded"),
        ({"LR": "2"}, "failed"),
    ]
    assert [it.index for it in cluster.tasks(job, failed=True)] == [1]
    assert [it.text for it in cluster.logs(job, task=1)] == ["2"]
    with pytest.raises(ranq.Invalid, match="choose one with `task=`"):
        cluster.logs(job)


def test_jobs_are_found_by_each_filter(cluster, run):
    ended = run("true", name="sought")
    queued = cluster.submit({**NEVER_STARTS, "name": "sought"})

    def found(**filters):
        return [job.id for job in cluster.jobs(name="sought", **filters)]

    assert found(user="admin", pool="default", since=timedelta(hours=1)) == [queued.id, ended.id]
    assert found(state="queued") == found(since=datetime.now() + timedelta(hours=1)) == [queued.id]
    assert found(state=["failed", "succeeded"]) == [ended.id]
    assert found(node=ended.proto.attempts[0].nodes[0]) == [ended.id]
    with pytest.raises(ranq.Invalid, match="'done' is not a state; choose from queued, "):
        cluster.jobs(state="done")
    cluster.cancel(queued)


def test_tasks_sort_by_a_metric_and_outputs_pass_on(cluster, run):
    report = """[ $N = 0 ] || echo '{"loss": '$N'}' >$RANQ_OUTPUT/metrics.json"""
    sweep = run(report, sweep={"N": range(3)})
    assert [it.index for it in cluster.tasks(sweep, sort="loss", descending=True)] == [2, 1, 0]
    pages = cluster._tasks(ListTasksRequest(job=sweep.id, sort_by="loss", limit=1))
    assert [it.metrics for it in pages] == [{"loss": 1}, {"loss": 2}, {}]
    copy = run("cp $RANQ_INPUT_RUNS/task-2/* $RANQ_OUTPUT", inputs={"runs": sweep})
    assert copy.metrics == {"loss": 2}
