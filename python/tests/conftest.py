"""These tests need RANQ_CONFIG to name an admin's profile for a cluster on this machine, and
`ranq` on the PATH. tests/cluster/python.rs provides both, and tests restarts of the scheduler."""

import subprocess

import pytest
import ranq


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cluster():
    with ranq.Cluster() as cluster:
        yield cluster


@pytest.fixture
def run(cluster):
    """Runs a command to its successful end."""

    def run(command, **fields):
        return cluster.wait(cluster.submit({"command": command, **fields}), check=True)

    return run


@pytest.fixture
def shell():
    """Returns a script's stdout."""
    return lambda script: subprocess.check_output(["bash", "-ec", script], text=True).strip()
