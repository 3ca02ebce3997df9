import base64
import os
import socket
import ssl
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ranq
from ranq._channel import _certificates_of
from ranq._token import PREFIX, parse_token
from ranq.v1.cluster_pb2 import GetCallerRequest
from ranq.v1.cluster_pb2_grpc import ClusterStub


@pytest.fixture
def token():
    return Path(os.environ["RANQ_CONFIG"]).read_text().split()[-1]


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def caller(cluster):
    return cluster.call(lambda it: ClusterStub(it).GetCaller(GetCallerRequest())).name


def test_the_profile_is_found_as_the_command_finds_it(shell, monkeypatch, tmp_path):
    ada, bob, cy = (shell(f"ranq user add {name}") for name in ["ada", "bob", "cy"])
    monkeypatch.delenv("RANQ_CONFIG")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with pytest.raises(ranq.Invalid, match="no cluster is set up; run `ranq login"):
        ranq.Cluster()
    shell(f"mkdir -p state/ranq/local; echo token: {ada} >state/ranq/local/admin.yaml")
    assert caller(ranq.Cluster()) == "ada"
    shell(f"ranq login {bob}")
    assert caller(ranq.Cluster()) == "bob"
    monkeypatch.setenv("RANQ_CONFIG", "other.yaml")
    with pytest.raises(ranq.Invalid, match="cannot read other.yaml: No such file"):
        ranq.Cluster()
    shell(f"ranq login {cy}")
    assert caller(ranq.Cluster()) == "cy"
    assert caller(ranq.Cluster(f"\ufeff{ada}\r\n")) == "ada"


def test_a_bad_token_or_profile_is_named_and_never_quoted(token, shell):
    for length in range(len(token)):
        with pytest.raises(ranq.Invalid, match="damaged|not a ranq login token"):
            ranq.Cluster(token[:length])
    with pytest.raises(ranq.Invalid, match="this is a join token"):
        ranq.Cluster(shell("ranq token create"))
    with pytest.raises(ranq.Invalid, match="larger than 1 MiB"):
        ranq.Cluster(profile="/dev/zero")
    for text in [token, f"token: [{token}", f"token: {token}\nadresses: []"]:
        Path("profile").write_text(text)
        with pytest.raises(ranq.Invalid, match="profile is not a profile") as refusal:
            ranq.Cluster(profile="profile")
        assert token[-20:] not in "".join(traceback.format_exception(refusal.value))


def test_other_users_jobs_and_revoked_tokens_are_denied(run, shell):
    job, token = run("true"), shell("ranq user add eve")
    eve = ranq.Cluster(token)
    with pytest.raises(ranq.Denied, match="another user"):
        eve.job(job)
    shell(f"ranq token revoke {token}")
    with pytest.raises(ranq.Denied, match="revoked"):
        list(eve.jobs())


def test_any_address_that_answers_will_do(token, closed_port, monkeypatch):
    for name in ["https_proxy", "grpc_proxy"]:
        monkeypatch.setenv(name, f"http://{closed_port}")
    [real] = parse_token(token).addresses
    Path("profile").write_text(f"token: {token}\naddresses: ['{closed_port}', '{real}']")
    assert caller(ranq.Cluster(profile="profile")) == "admin"
    with pytest.raises(ranq.Unavailable, match=f"scheduler at {closed_port}: Connection refused"):
        caller(ranq.Cluster(token, addresses=[closed_port]))
    with pytest.raises(ranq.Invalid, match="write it as HOST:PORT"):
        caller(ranq.Cluster(token, addresses=["127.0.0.1"]))


def test_a_token_for_another_ca_is_refused(token):
    body = token.removeprefix(PREFIX)
    packed = base64.urlsafe_b64decode(body + "==")
    packed = packed.replace(parse_token(token).ca_fingerprint, bytes(32))
    other = PREFIX + base64.urlsafe_b64encode(packed).decode().rstrip("=")
    with pytest.raises(ranq.Denied, match="not the cluster that made this token"):
        caller(ranq.Cluster(other))


@pytest.mark.parametrize("shows_the_ca", [False, True])
def test_a_server_that_the_ca_did_not_sign_is_sent_nothing(token, shell, shows_the_ca):
    shell(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key "
        "-out chain -subj /CN=ranq-scheduler -addext subjectAltName=DNS:ranq-scheduler 2>&1"
    )
    if shows_the_ca:
        ca = _certificates_of(parse_token(token).addresses[0])[-1]
        Path("chain").write_text(Path("chain").read_text() + ssl.DER_cert_to_PEM_cert(ca))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("chain", "key")
    tls.set_alpn_protocols(["h2"])
    received = []

    def serve(listener):
        for _ in range(2):
            try:
                with tls.wrap_socket(listener.accept()[0], server_side=True) as connection:
                    received.append(connection.recv(4096))
            except OSError:
                received.append(b"")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = threading.Thread(target=serve, args=[listener], daemon=True)
        server.start()
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(ranq.Unavailable if shows_the_ca else ranq.Denied):
            caller(ranq.Cluster(token, addresses=[address], patience=0))
        server.join()
    assert set(received) == {b""}


def test_threads_share_a_cluster_until_it_is_closed(cluster):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(caller, [cluster] * 16)) == {"admin"}
    cluster.close()
    with pytest.raises(ranq.Error, match="is closed"):
        caller(cluster)
