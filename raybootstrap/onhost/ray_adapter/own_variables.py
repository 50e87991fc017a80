"""A plugin in Ray's runtime_env agent, by which each worker keeps its host's settings whatever its driver copies."""

from __future__ import annotations

import os
from typing import Any

from raybootstrap.core import copied_variables
from raybootstrap.core.copied_variables import FINGERPRINTS_VARIABLE
from raybootstrap.core.names import JOB_VARIABLE
from raybootstrap.onhost.ray_adapter import private_api
from raybootstrap.onhost.store import job_files, node_state


class OwnVariables(private_api.plugin_class()):  # type: ignore[misc]
    # Ray calls a plugin for each runtime_env that has a field of its name.
    name = "env_vars"
    # The last, after Ray's own have added to PYTHONPATH.
    priority = 100

    def __init__(self) -> None:
        self._node = node_state.current()
        stored = node_state.stored_environment(self._node)
        self._own, self._heads = stored["raylet"] or stored["env"], stored["heads"]

    def modify_context(self, uris: list[str], runtime_env: object, context: Any, logger: Any) -> None:
        given = context.env_vars
        env = copied_variables.set_on_purpose(given, self._own, self._heads)
        if "PYTHONPATH" in env:
            # The host's own has our code, and under `image` it may have Ray.
            folders = [*env["PYTHONPATH"].split(os.pathsep), *self._own["PYTHONPATH"].split(os.pathsep)]
            env["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(folders))
        if "BASH_ENV" in given and "BASH_ENV" not in env and JOB_VARIABLE in given:
            # The copy of the site's own has taken the place of the job's.
            env["BASH_ENV"] = str(job_files.worker_script(self._node, given[JOB_VARIABLE]))
        # If this worker copies its environment in turn, what was set on purpose for it stays so.
        untouched = {name: value for name, value in self._own.items() if name not in env}
        env[FINGERPRINTS_VARIABLE] = copied_variables.with_fingerprints(untouched)[FINGERPRINTS_VARIABLE]
        context.env_vars = env
