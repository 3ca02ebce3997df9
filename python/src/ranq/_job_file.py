"""Splits a job file into its jobs, and finds what each sends. The scheduler judges the rest."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ranq._errors import Invalid
from ranq._input import read_text
from ranq._model import Job

StrPath = str | os.PathLike[str]
Fields = Mapping[str, Any]


@dataclass(frozen=True)
class JobText:
    text: str
    send: tuple[str, ...]


def _to_json(value: object) -> object:
    if isinstance(value, Job):
        return value.id
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    # NumPy's and PyTorch's arrays and numbers have this.
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{value!r} is not text, a number, a list or a dict")


def _from_fields(fields: object) -> JobText:
    try:
        text = json.dumps(fields, default=_to_json, allow_nan=False, ensure_ascii=False, indent=1)
    except (TypeError, ValueError) as error:
        raise Invalid(f"cannot write the job as JSON: {error}") from None
    job = json.loads(text)
    send = (job.get("send") or []) if isinstance(job, dict) else []
    return JobText(text, tuple(map(str, send if isinstance(send, list) else [send])))


def _send_of(job: yaml.Node | None) -> tuple[str, ...]:
    if not isinstance(job, yaml.MappingNode):
        return ()
    yaml.constructor.SafeConstructor().flatten_mapping(job)
    send = {str(key.value): value for key, value in job.value}.get("send")
    entries = send.value if isinstance(send, yaml.SequenceNode) else [send]
    scalars = [it for it in entries if isinstance(it, yaml.ScalarNode)]
    return tuple(it.value for it in scalars if not it.tag.endswith(":null"))


def _from_yaml(text: str) -> list[JobText]:
    # Nodes keep each value as it was written. As a Python value, `1:30:00` would be 5400.
    root = yaml.compose(text, yaml.SafeLoader)
    if not isinstance(root, yaml.SequenceNode):
        return [JobText(text, _send_of(root))]
    texts = [yaml.serialize(job, allow_unicode=True) for job in root.value]
    return [JobText(text, _send_of(job)) for text, job in zip(texts, root.value, strict=True)]


def _from_file(path: Path) -> list[JobText]:
    text = read_text(path)
    if text.startswith("#!") and "\n#SBATCH" in text:
        raise Invalid(f"{path} is a Slurm script; submit it with the `ranq submit` command")
    try:
        text.encode()
        jobs = json.loads(text)
    except UnicodeError:
        raise Invalid(f"{path} is not UTF-8 text; is it a job file?") from None
    except ValueError:
        jobs = None
    # JSON is YAML, but PyYAML refuses the tabs that may indent it.
    if jobs is not None:
        text = text.replace("\t", " ")
    try:
        return _from_yaml(text)
    except yaml.YAMLError as error:
        raise Invalid(f"{path} is neither YAML nor JSON: {error}") from None


def load_jobs(jobs: StrPath | Sequence[Fields]) -> tuple[list[JobText], Path]:
    """Also returns the folder that the paths in `send` start from."""
    if isinstance(jobs, str) and (": " in jobs or "\n" in jobs) and not os.path.exists(jobs):
        raise Invalid("a string names a job file; give the job's fields as a dict")
    if isinstance(jobs, str | os.PathLike):
        return _from_file(Path(jobs)), Path(jobs).parent
    if isinstance(jobs, Mapping):
        raise Invalid("this is one job and not a list; use `submit`")
    return [_from_fields(job) for job in jobs], Path()
