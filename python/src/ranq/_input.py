"""Reads a user's small files."""

from pathlib import Path

from ranq._errors import Invalid

MOST_BYTES = 1 << 20


def read_text(path: Path) -> str:
    """Stops at 1 MiB, as the command does, since a path may name /dev/zero."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MOST_BYTES:
        raise Invalid(f"cannot read {path}: it is larger than 1 MiB; is it the right file?")
    return data.decode("utf-8-sig", "surrogateescape")
