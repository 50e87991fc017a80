"""Installs the bundled wheels into private folders. The image's own packages are never touched."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

WHEELS = Path(__file__).resolve().with_name("wheels")


def install_bundle() -> None:
    # Seen by this process alone, so the job still gets the image's pydantic.
    sys.path.insert(0, _install("raybootstrap"))
    if not importlib.util.find_spec("ray"):
        # For the job too, but last on the path: whatever the image has comes first.
        hook = Path(tempfile.mkdtemp(), "sitecustomize.py")
        hook.write_text(f"import sys\nsys.path.append({_install('ray')!r})\n")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(hook.parent)]))


def _install(name: str) -> str:
    wheels, target = sorted((WHEELS / name).glob("*.whl")), tempfile.mkdtemp(prefix=f"{name}-")
    # The job's own imports of Ray are many, and worth the bytecode.
    options = ["--quiet", "--no-index", "--no-deps", "--compile" if name == "ray" else "--no-compile"]
    if not wheels or subprocess.call([sys.executable, "-m", "pip", "install", *options, "--target", target, *wheels]):
        version = ".".join(map(str, sys.version_info[:2]))
        reason = f"{name} could not be installed from {WHEELS}. Run `./bundle {version}`, and submit the job again."
        Path("/opt/ml/output/failure").write_text(reason)
        sys.exit(reason)
    return target
