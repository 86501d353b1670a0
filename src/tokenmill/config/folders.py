"""Makes the folders under --cache-dir."""

import os
from pathlib import Path


def make_private_folder(folder: Path) -> None:
    """The user's own folder may be one that others can write to, such as /tmp, so our files lie in one within it."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.geteuid():
        raise PermissionError(0, f"{folder} belongs to another user")
    if status.st_mode & 0o777 != 0o700:
        folder.chmod(0o700)
