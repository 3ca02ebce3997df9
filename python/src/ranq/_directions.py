"""Asks the scheduler where it is and which CA it has, since both can change."""

import ipaddress
from dataclasses import replace

import grpc

from ranq._errors import Invalid
from ranq._token import Token, parse_token, redirected

ASK_SECONDS = 5
# Of the addresses that are no longer advertised, this many are kept.
MOST_UNADVERTISED = 4


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def merge(known: list[str], advertised: list[str], in_use: str) -> list[str]:
    is_schedulers_machine = in_use in advertised and _is_loopback(in_use)
    new = [it for it in advertised if is_schedulers_machine or not _is_loopback(it)]
    others = [it for it in known if it not in advertised and it != in_use]
    kept = [it for it in known if it not in others[MOST_UNADVERTISED:]]
    return list(dict.fromkeys(kept + new))


def learn(channel: grpc.Channel, in_use: str, token: Token) -> Token:
    """Returns the token as it should now be. Addresses that replace its own stay as they are."""
    ask: grpc.UnaryUnaryMultiCallable[bytes, bytes]
    ask = channel.unary_unary("/ranq.v1.Cluster/GetCaller")
    own = parse_token(token.text).addresses
    try:
        _, call = ask.with_call(b"", timeout=ASK_SECONDS)
        headers = {name: str(value) for name, value in call.initial_metadata()}
        addresses = merge(own, headers["ranq-addresses"].split(), in_use)
        new = redirected(token, addresses, bytes.fromhex(headers["ranq-ca"]))
    except (grpc.RpcError, KeyError, ValueError, Invalid):
        # The caller's own call says what is wrong. An older scheduler sends no such headers.
        return token
    return new if token.addresses == own else replace(new, addresses=token.addresses)
