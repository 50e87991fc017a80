"""Installs the bundled wheels into private folders. The image's own packages are never touched."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
WHEELS = HERE / "wheels"


def install_bundle() -> None:
    # Seen by this process alone, so the job still gets the image's pydantic.
    ours = _install("raybootstrap", tempfile.mkdtemp(prefix="raybootstrap-"))
    sys.path.insert(0, ours)
    if not _has_working_ray():
        folder = Path(tempfile.mkdtemp(prefix="ray-"))
        _install("ray", str(folder / "packages"))
        (folder / "ray").symlink_to(folder / "packages/ray")
        shutil.copy(Path(ours, "raybootstrap/onhost/containers/bundled_ray.py"), folder / "sitecustomize.py")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def _has_working_ray() -> bool:
    from raybootstrap.model import ray_versions
    from raybootstrap.onhost.ray_adapter.daemons import MODULES

    script = f"import {', '.join(MODULES)}; print(ray.__version__)"
    tried = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    return not tried.returncode and ray_versions.release(tried.stdout.split()[-1]) >= ray_versions.OLDEST


def _install(name: str, target: str) -> str:
    wheels = sorted((WHEELS / name).glob("*.whl"))
    # The job's own imports of Ray are many, and worth the bytecode.
    options = ["--quiet", "--no-index", "--no-deps", "--compile" if name == "ray" else "--no-compile"]
    if not wheels or subprocess.call([sys.executable, "-m", "pip", "install", *options, "--target", target, *wheels]):
        version = ".".join(map(str, sys.version_info[:2]))
        reason = f"{name} could not be installed from {WHEELS}. Run `./bundle {version}`, and submit the job again."
        Path("/opt/ml/output/failure").write_text(reason)
        sys.exit(reason)
    return target
