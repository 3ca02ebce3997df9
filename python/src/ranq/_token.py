"""A login token says where the scheduler is, how to know it, and who is calling."""

import base64
from dataclasses import dataclass, field
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from ranq._errors import Invalid

PREFIX = "ranq-login-"
# The numbers of the fields of the protobuf message that follows the prefix.
ADDRESS, CA_FINGERPRINT, SECRET = 1, 2, 3
DAMAGED = "the token is damaged or cut short; copy it again, whole"


@dataclass(frozen=True)
class Token:
    text: str = field(repr=False)
    addresses: list[str]
    ca_fingerprint: bytes
    secret: bytes = field(repr=False)


def parse_token(text: str) -> Token:
    text = text.lstrip("\ufeff").strip()
    if text.startswith("ranq-join-"):
        raise Invalid(
            "this is a join token, for nodes; "
            "an admin prints a login token with `ranq user add NAME`"
        )
    if not text.startswith(PREFIX):
        raise Invalid(f"this is not a ranq login token: those start with `{PREFIX}`")
    body = text.removeprefix(PREFIX)
    try:
        packed = base64.b64decode(body + "=" * (-len(body) % 4), altchars="-_", validate=True)
        unknown: Any = UnknownFieldSet(Empty.FromString(packed))
        fields = [(it.field_number, it.data) for it in unknown if isinstance(it.data, bytes)]
        addresses = [data.decode() for number, data in fields if number == ADDRESS]
    except (ValueError, DecodeError):
        raise Invalid(DAMAGED) from None
    last = dict(fields)
    if not addresses or len(last.get(CA_FINGERPRINT, b"")) != 32 or not last.get(SECRET):
        raise Invalid(DAMAGED)
    return Token(text, addresses, last[CA_FINGERPRINT], last[SECRET])


def _field(number: int, data: bytes) -> bytes:
    length, size = bytearray(), len(data)
    while size > 0x7F:
        length.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + data


def redirected(token: Token, addresses: list[str], ca_fingerprint: bytes) -> Token:
    """The same secret, for a scheduler that has moved or has a new CA."""
    packed = b"".join(_field(ADDRESS, it.encode()) for it in addresses)
    packed += _field(CA_FINGERPRINT, ca_fingerprint) + _field(SECRET, token.secret)
    return parse_token(PREFIX + base64.urlsafe_b64encode(packed).decode().rstrip("="))
