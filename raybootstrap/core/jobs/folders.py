"""Tells which job a folder belongs to."""

from __future__ import annotations

import posixpath
import re

# In a runtime env's values, this stands for the job's folder.
FOLDER_VARIABLE = "RAY_RUNTIME_ENV_CREATE_WORKING_DIR"
# In a job's folder: a runtime env's py_modules.
MODULES_FOLDER = ".py_modules"


def owner_of(cluster: str, cwd: str | None) -> str | None:
    """Returns the job whose own folder is `cwd`, or holds it."""
    pattern = rf"(?:^|/)\.raybootstrap/clusters/{re.escape(cluster)}/jobs/(\w[\w.-]*)/work(?:/|$)"
    found = re.search(pattern, posixpath.normpath(cwd or "."))
    return found[1] if found else None
