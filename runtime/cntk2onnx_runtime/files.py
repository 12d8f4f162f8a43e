"""Writing files so that a full disk or an interrupt loses nothing."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

FilePath = str | os.PathLike[str]


def writable_target(path: FilePath) -> Path:
    """The file that writing to `path` would create or replace, behind any links. An OSError says why there is none."""
    text = os.fspath(path)
    if os.path.basename(text) in ("", ".", ".."):
        raise OSError(errno.EISDIR, "it is not a regular file; end the path with a file's name", text or "''")
    target = Path(os.path.realpath(text))
    try:
        if not stat.S_ISREG(os.stat(text).st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file", text)
        if not os.access(text, os.W_OK):  # A rename would replace even a write-protected file.
            raise OSError(errno.EACCES, os.strerror(errno.EACCES), text)
    except FileNotFoundError:
        if not target.parent.is_dir():
            raise
    return target


@contextmanager
def draft_of(path: FilePath) -> Iterator[Path]:
    """Yields a path of the same name in a private folder. What is written there replaces `path` if the block succeeds.

    Other files in that folder go beside `path` first. On failure nothing is touched and nothing is left.
    """
    target = writable_target(path)
    folder = target.with_name(f".{secrets.token_hex(8)}.partial")
    draft = folder / Path(path).name
    try:
        # On Windows a file keeps the access list of the folder that it was made in, so that must be the usual one.
        folder.mkdir(0o777 if os.name == "nt" else 0o700)
        yield draft
        companions = (file for file in folder.iterdir() if file != draft)
        moves = {file: writable_target(Path(path).with_name(file.name)) for file in companions} | {draft: target}
        for file, destination in moves.items():
            _flush_to_disk(file)  # A full disk must show before any old file is replaced.
            _inherit_access(file, destination if destination.exists() else target)
        for file, destination in moves.items():
            file.replace(destination)
    except OSError as error:
        if error.filename is None or str(error.filename).startswith(str(folder)):
            error.filename = os.fspath(path)
        raise
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """Yields a file that replaces `path` once it is complete. On failure `path` is untouched and nothing is left."""
    with draft_of(path) as draft, open(draft, "xb") as file:
        yield file


def _flush_to_disk(path: Path) -> None:
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


def _inherit_access(new: Path, old: Path) -> None:
    """Gives `new` the owner, group and permissions of `old`, as far as this process may."""
    if not old.exists():
        return
    before = old.stat()
    shutil.copystat(old, new)  # Unlike the mode alone, this includes access control lists.
    os.utime(new)
    if hasattr(os, "chown"):
        for owner, group in ((-1, before.st_gid), (before.st_uid, -1)):
            with suppress(OSError):
                os.chown(new, owner, group)
    if new.stat().st_gid != before.st_gid:  # The rights of one group must not pass to another.
        new.chmod(stat.S_IMODE(before.st_mode) & ~stat.S_IRWXG)
