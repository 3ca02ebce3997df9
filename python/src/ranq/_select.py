"""Chooses which files of a folder are sent, by the same rules as the command."""

import os
import subprocess
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pathspec import GitIgnoreSpec

from ranq._input import read_text

# Each ignore file comes with the folder that its patterns start from. The nearest is first.
IgnoreFiles = tuple[tuple[Path, GitIgnoreSpec], ...]


def _read_ignore_files(folder: Path, *names: str) -> IgnoreFiles:
    paths = [folder / name for name in names if (folder / name).is_file()]
    return tuple((folder, GitIgnoreSpec.from_lines(read_text(it).splitlines())) for it in paths)


def _verdict(files: IgnoreFiles, path: Path, is_folder: bool) -> bool | None:
    """Whether the path is ignored, or None if no pattern matches it."""
    for folder, patterns in files:
        name = path.relative_to(folder).as_posix() + ("/" if is_folder else "")
        if (is_ignored := patterns.check_file(name).include) is not None:
            return is_ignored
    return None


def _tracked_in(folder: Path) -> frozenset[Path]:
    """The files that git tracks, and the folders above them."""
    # A repository's own settings could name a program for git to run.
    git = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z", "--recurse-submodules"]
    try:
        names = subprocess.run(git, cwd=folder, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        warnings.warn(
            f"files in {folder} that .gitignore lists are left out even if git tracks them "
            f"({error}); name them in `send`",
            stacklevel=1,
        )
        return frozenset()
    files = [folder / os.fsdecode(name) for name in names.split(b"\0") if name]
    return frozenset(files).union(*(it.parents for it in {file.parent / "_" for file in files}))


@dataclass(frozen=True)
class _Rules:
    obeys_git: bool
    ranq: IgnoreFiles = ()
    git: IgnoreFiles = ()
    tracked: frozenset[Path] = frozenset()

    def within(self, folder: Path) -> "_Rules":
        rules = self
        if (folder / ".git").exists():
            rules = replace(rules, git=(), tracked=_tracked_in(folder))
        return replace(
            rules,
            ranq=_read_ignore_files(folder, ".ranqignore") + rules.ranq,
            git=_read_ignore_files(folder, ".gitignore", ".git/info/exclude") + rules.git,
        )

    def is_ignored_by_git(self, path: Path, is_folder: bool) -> bool:
        return self.obeys_git and bool(_verdict(self.git, path, is_folder))


def _walk(folder: Path, rules: _Rules, only_tracked: bool = False) -> Iterator[Path]:
    rules = rules.within(folder)
    for path in sorted(folder.iterdir()):
        is_folder = path.is_dir() and not path.is_symlink()
        by_ranq = _verdict(rules.ranq, path, is_folder)
        if path.name == ".git" or by_ranq:
            continue
        is_ignored = (
            only_tracked
            or path.name == "ranq-out"
            or (by_ranq is None and rules.is_ignored_by_git(path, is_folder))
        )
        if not is_ignored or path in rules.tracked:
            yield path
            if is_folder:
                yield from _walk(path, rules, only_tracked=is_ignored)


def _rules_above(root: Path, top: Path) -> _Rules:
    rules = _Rules(obeys_git=True)
    for folder in reversed(root.parents):
        if folder.is_relative_to(top):
            rules = rules.within(folder)
    return rules


def select(base: Path, root: Path) -> list[Path]:
    """The root and what is sent from beneath it. `base` is where the job's paths start."""
    if not root.is_dir():
        return [root]
    repository = next((it for it in (root, *root.parents) if (it / ".git").exists()), None)
    # Ignore files above the root count only within the same repository, as for git.
    rules = _rules_above(root, repository or root)
    sent = list(_walk(root, rules))
    if root != base:
        # `data/*` empties a folder, often but for a `.gitkeep`.
        is_emptied = all(path.is_dir() or path.name.startswith(".") for path in sent)
        above = rules if repository else _rules_above(root, base)
        if is_emptied or above.is_ignored_by_git(root, is_folder=True):
            sent = list(_walk(root, replace(rules, obeys_git=False)))
    return [root, *sent]
