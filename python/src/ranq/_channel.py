"""Opens a gRPC channel to a scheduler that is known only by its CA's fingerprint.

grpcio cannot check a fingerprint. So a first TLS handshake, which sends nothing, fetches the CA.
Once that matches, it is the only root that the channel trusts, and the token goes nowhere else.
"""

import hashlib
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor, as_completed
from urllib.parse import urlsplit

import grpc

from ranq._errors import Denied, Error, Invalid, Unavailable
from ranq._token import Token

# Every scheduler's certificate has this name, so any address or tunnel can lead to it.
SERVER_NAME = "ranq-scheduler"
CONNECT_SECONDS = 5
OPTIONS = [
    ("grpc.max_receive_message_length", 16 << 20),
    # The command uses no proxy either.
    ("grpc.enable_http_proxy", 0),
    # A new channel must not inherit an old one's pause before it reconnects.
    ("grpc.use_local_subchannel_pool", 1),
    # Pings find a frozen scheduler during a stream that is silent for hours.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise Invalid(f"{address!r} is not a scheduler's address; write it as HOST:PORT")


def _certificates_of(address: str, name: str = SERVER_NAME) -> list[bytes]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with (
        socket.create_connection(_host_and_port(address), CONNECT_SECONDS) as plain,
        context.wrap_socket(plain, server_hostname=name) as tls,
    ):
        if hasattr(tls, "get_unverified_chain"):
            return list(tls.get_unverified_chain())
        # The method is public only since Python 3.13.
        chain = getattr(tls, "_sslobj").get_unverified_chain() or []  # noqa: B009
        return [ssl.PEM_cert_to_DER_cert(certificate.public_bytes()) for certificate in chain]


def _fetch_ca(address: str, fingerprint: bytes) -> tuple[str, bytes]:
    """Returns the name to ask for, and the CA. A scheduler with two gives the new one by name."""
    for name in [SERVER_NAME, f"{fingerprint.hex():.16}.{SERVER_NAME}"]:
        try:
            certificates = _certificates_of(address, name)
        except OSError as error:
            raise Unavailable(f"{address}: {error.strerror or error}") from error
        for certificate in certificates:
            if hashlib.sha256(certificate).digest() == fingerprint:
                return name, ssl.DER_cert_to_PEM_cert(certificate).encode()
    raise Denied(
        f"{address}: it is not the cluster that made this token, or its CA has been replaced; "
        "ask its admin for a new one"
    )


def _find_scheduler(token: Token) -> tuple[str, tuple[str, bytes]]:
    """Returns the first address to answer, and its CA. Of several, only the leader listens."""
    pool = ThreadPoolExecutor(len(token.addresses))
    dials = {pool.submit(_fetch_ca, it, token.ca_fingerprint): it for it in token.addresses}
    pool.shutdown(wait=False)
    failures: list[Error] = []
    for dial in as_completed(dials):
        try:
            return dials[dial], dial.result()
        except (Unavailable, Denied) as error:
            failures.append(error)
    kind = Denied if all(isinstance(it, Denied) for it in failures) else Unavailable
    raise kind("cannot reach the scheduler at " + "; nor at ".join(map(str, failures)))


def open_channel(token: Token) -> tuple[grpc.Channel, str]:
    """Also returns the address that it leads to."""
    address, (name, ca) = _find_scheduler(token)
    credentials = grpc.composite_channel_credentials(
        grpc.ssl_channel_credentials(ca), grpc.access_token_call_credentials(token.text)
    )
    options = [*OPTIONS, ("grpc.ssl_target_name_override", name)]
    return grpc.secure_channel(f"dns:///{address}", credentials, options), address
