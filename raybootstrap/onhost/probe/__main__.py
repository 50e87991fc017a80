"""By hand, from a checkout: python3 -m raybootstrap.onhost.probe"""

from __future__ import annotations

import json
import sys

from raybootstrap.onhost.probe import gather
from raybootstrap.onhost.rpc.session import Session

facts = gather(Session({}, "by-hand", "localhost"), own_python=sys.executable)
# As in saved facts, each of nvidia-smi's answers is a key of the report.
report: dict[str, object] = {**facts["gpu_report"], **facts["gpu_report"]["outcomes"]}
del report["outcomes"]
print(json.dumps({**facts, "gpu_report": report}, indent=1))
