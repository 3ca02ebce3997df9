"""Finds the token that the `ranq` command would use."""

import os
import tempfile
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


def update_profile(path: Path, old: Token, new: Token) -> bool:
    """Puts `new` in the place of `old`, if the file still has that and is ours to write."""
    try:
        path, text = path.resolve(), read_text(path)
        # Root must not make the scheduler's own admin.yaml unreadable to it.
        if old.text not in text or not path.is_file() or path.stat().st_uid != os.geteuid():
            return False
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            copy = Path(folder, path.name)
            copy.touch(0o600)
            with copy.open("w", encoding="utf-8") as file:
                file.write(text.replace(old.text, new.text))
                file.flush()
                os.fsync(file.fileno())
            copy.replace(path)
    except (OSError, Invalid):
        return False
    return True
