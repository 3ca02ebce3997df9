import hashlib
import os
from pathlib import Path

import pytest
import ranq
from ranq._destination import Destination, Refused
from ranq.v1.blobs_pb2 import FILE_KIND_LINK, File

LIST_TREE = r"find . -mindepth 1 -printf '%p %y %l\n' -type f -executable -printf 'x %p\n' | sort"
PROJECT = r"""
mkdir -p p/{src/data,data,logs,ranq-out,empty,scratch,inner} outside; cd p
touch a.py .env src/{b.py,b.log,keep.log,data/loader.py,data/cache} data/rows logs/{.gitkeep,1} \
    ranq-out/old scratch/x inner/{c.log,d.tmp} ../outside/o
chmod +x a.py; ln -s a.py link; ln -s ../outside out
printf '%s\n' .env '*.log' data/ 'logs/*' '!.gitkeep' >.gitignore
echo '!keep.log' >src/.gitignore; echo '*.tmp' >inner/.gitignore; echo scratch >.ranqignore
"""
REPOSITORY = "git init -q . && git init -q inner && git add -f src/data/loader.py scratch/x"
OUTPUTS = r"""
seq 300000 >left; cd $RANQ_OUTPUT; mkdir -p d/empty; seq 500000 >big; cp big d/same; : >none
ln -s ../big d/link; echo x >"$(printf 'odd\377')"; echo x >run; chmod +x run
truncate -s 30M sparse; echo a | dd of=sparse bs=1M seek=9 conv=notrunc; echo z >>sparse
"""


@pytest.mark.parametrize("setup", ["true", REPOSITORY])
def test_send_chooses_the_same_files_as_the_command(cluster, shell, setup):
    shell(f"{PROJECT}\n{setup}")
    listings = []
    for send in [["."], ["src", "data", "logs", ".env"], ["../outside", "src/data", ".", "out"]]:
        job = cluster.submit({"command": LIST_TREE, "send": send}, folder="p")
        Path("list.sh").write_text(LIST_TREE)
        flags = " ".join(f"--send {it}" for it in send)
        theirs = int(shell(f'cd p; ranq submit {flags} --command "$(cat ../list.sh)"'))
        ours, theirs = ([it.text for it in cluster.logs(id, follow=True)] for id in (job, theirs))
        assert ours == theirs
        listings.append("\n".join(ours))
    assert "x ./a.py" in listings[0] and ".env" not in listings[0]
    assert ("loader.py" in listings[0]) == (setup == REPOSITORY)


def test_large_empty_and_many_files_arrive_whole(cluster, run, shell):
    shell("seq 900000 >big; : >empty; mkdir many; for i in $(seq 600); do echo $i >many/$i; done")
    digest = "cat big empty many/* | sha256sum"
    job = run(digest, send=[Path("big"), "empty", "many"])
    assert [it.text for it in cluster.logs(job)] == [shell(digest)]


def test_two_files_for_one_place_are_refused(cluster, shell):
    shell("mkdir p; touch a p/a")
    with pytest.raises(ranq.Invalid, match="would both be sent as a"):
        cluster.submit({"command": "true", "send": ["a", "../a"]}, folder="p")


@pytest.mark.parametrize("on_storage", [False, True])
def test_fetch_gives_the_same_tree_as_the_command(cluster, run, shell, on_storage):
    shell("mkdir share; ranq storage add share $PWD/share")
    job = run(OUTPUTS, **({"output_to": "share"} if on_storage else {}))
    for _ in range(2):
        assert cluster.fetch(job) == Path(f"ranq-out/{job.id}")
    shell(f"ranq get {job.id} --to theirs; diff -r --no-dereference theirs ranq-out/{job.id}")
    out = Path(f"ranq-out/{job.id}")
    assert (out / "work/left").read_text().endswith("\n300000\n")
    assert os.access(out / "run", os.X_OK)
    assert os.listdir(cluster.fetch(job, "one", paths=["b*"])) == ["big"]
    with pytest.raises(ranq.NotFound, match="absent"):
        cluster.fetch(job, paths=["absent"])


def test_each_task_has_a_folder(cluster, run, shell):
    job = run("cd $RANQ_OUTPUT; touch all only-$RANQ_TASK_INDEX", array="0-1")
    cluster.fetch(job, "every")
    cluster.fetch(job, "one", task=1)
    cluster.fetch(job, "some", paths=["only-1"])
    assert shell("find every one some -type f | sort").split() == [
        *(f"every/task-{task}/{name}" for task in "01" for name in ["all", f"only-{task}"]),
        "one/all",
        "one/only-1",
        "some/task-1/only-1",
    ]


def test_files_that_cannot_be_fetched_are_named_and_the_rest_come(cluster, run, shell):
    job = run("cd $RANQ_OUTPUT; mkdir d; echo 1 >d/f; seq 500000 >e; echo 2 >good")
    shell("mkdir -p to/e elsewhere; ln -s ../elsewhere to/d")
    with pytest.raises(ranq.TransferFailed, match="2 could not be fetched") as error:
        cluster.fetch(job, "to")
    assert "d/f: the path leads out" in str(error.value)
    assert "e: Is a directory" in str(error.value)
    assert Path("to/good").read_text() == "2\n"
    assert (sorted(os.listdir("to")), os.listdir("elsewhere")) == (["d", "e", "good"], [])


def test_a_destination_takes_only_what_was_listed_and_stays_inside(tmp_path):
    to = Destination(Path("to"))

    def file(path):
        return File(path=path, size=2, sha256=hashlib.sha256(b"ok").hexdigest())

    def link(path, target):
        to.add_folder_or_link(File(path=path, kind=FILE_KIND_LINK, link_target=target))

    to.add_file(file(b"a"), [b"o", b"k"])
    for data, saying in [(b"no", "SHA-256"), (b"o", "shorter"), (b"oka", "longer")]:
        with pytest.raises(Refused, match=saying):
            to.add_file(file(b"a"), [data])
    for path in [b"../b", os.fsencode(tmp_path / "b"), b"c/../../b", b".."]:
        with pytest.raises(Refused, match="leads out"):
            to.add_file(file(path), [b"ok"])
    link(b"d/top", b"..")
    for path, target in [(b"d/top/up", b".."), (b"e", b"d/top/.."), (b"e", b"/")]:
        with pytest.raises(Refused, match="leads out"):
            link(path, target)
    assert (os.listdir(), sorted(os.listdir("to"))) == (["to"], ["a", "d"])
    assert Path("to/a").read_text() == "ok"
