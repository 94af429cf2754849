"""Writing files so that a failure leaves nothing half-written."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty temporary file that replaces `path` if the block succeeds, and is removed if it fails.

    The file lies in the same folder, which must exist, and has the same suffix, so writers that choose a format by
    suffix work. A symbolic link is written through, and a file that is replaced keeps its permissions.
    """
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Is a folder; give the name of a file", os.fspath(path))
    if target.exists() and not target.is_file():
        raise OSError(errno.EINVAL, "Is a device or a pipe; give the name of an ordinary file", os.fspath(path))
    temporary = target.with_name(f".{uuid.uuid4().hex}{Path(path).suffix}")
    try:
        temporary.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        yield temporary
        if target.exists():
            temporary.chmod(target.stat().st_mode)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
