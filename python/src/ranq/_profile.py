"""Finds the token that the `ranq` command would use."""

import os
from dataclasses import replace
from pathlib import Path

import yaml

from ranq._errors import Invalid
from ranq._input import read_text
from ranq._token import Token, parse_token


def _xdg_folder(variable: str, within_home: str) -> Path:
    return Path(os.environ.get(variable) or os.path.expanduser(f"~/{within_home}"), "ranq")


def find_profile() -> Path:
    """RANQ_CONFIG; or else the last login; or else the cluster of a plain `ranq up`."""
    if named := os.environ.get("RANQ_CONFIG"):
        return Path(named)
    login = _xdg_folder("XDG_CONFIG_HOME", ".config") / "config.yaml"
    local = _xdg_folder("XDG_STATE_HOME", ".local/state") / "local/admin.yaml"
    for path in (login, local):
        if os.path.exists(path):
            return path
    raise Invalid(
        "no cluster is set up; run `ranq login TOKEN` or `ranq up`, "
        "or give a login token as `ranq.Cluster(token=...)`"
    )


def load_profile(path: Path) -> Token:
    try:
        profile = yaml.load(read_text(path), yaml.BaseLoader)
    except yaml.YAMLError:
        # The parser's message would quote the token.
        profile = None
    if (
        not isinstance(profile, dict)
        or not isinstance(profile.get("token"), str)
        or not isinstance(profile.get("addresses", []), list)
        or profile.keys() - {"token", "addresses"}
    ):
        raise Invalid(
            f"{path} is not a profile, which has `token:` and perhaps `addresses: [HOST:PORT]`; "
            "`ranq login TOKEN` writes one"
        )
    try:
        token = parse_token(profile["token"])
    except Invalid as error:
        raise Invalid(f"{path}: {error}") from None
    return replace(token, addresses=list(map(str, profile.get("addresses") or token.addresses)))
