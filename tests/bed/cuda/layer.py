"""Builds the folder that a test host lays over its site-packages to gain CUDA."""

import fcntl
import hashlib
import json
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent
SITE_PACKAGES = Path(sysconfig.get_path("purelib"))
BUILDS = Path(sys.prefix, "cuda-stand-in")
LIBNCCL = "nvidia/nccl/lib/libnccl.so.2"
OLDER_NCCL = "2.27.5"


def build_once(name, fill):
    """Test processes run side by side, and the first to come builds it."""
    BUILDS.mkdir(exist_ok=True)
    folder, draft = BUILDS / name, BUILDS / f"{name}.draft"
    with open(BUILDS / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            fill(draft)
            draft.rename(folder)
    return folder


def for_cpu_torch():
    packages = [*SITE_PACKAGES.glob("torch-*/RECORD"), *SITE_PACKAGES.glob("nvidia_nccl*/RECORD")]
    inputs = sorted([HERE / "standin.c", *HERE.glob("*.py"), *packages])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:12]
    return build_once(f"cpu-{digest}", lambda folder: fill(folder, SITE_PACKAGES, "cpu"))


def nvml():
    def build(folder):
        subprocess.run(["gcc", "-O1", "-shared", "-fPIC", source, "-o", folder / "libnvidia-ml.so.1"], check=True)

    source = HERE / "nvml_health.c"
    return build_once(f"nvml-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}", build)


def older_nccl():
    def install(folder):
        wheel = f"nvidia-nccl-cu12=={OLDER_NCCL}"
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", folder, wheel], check=True)
        index_runtime(folder / LIBNCCL, folder / "libnccl.json", "ncclGetVersion")

    return build_once(f"nccl-{OLDER_NCCL}", install)


def fill(folder, site_packages, build):
    """`build` is that of the torch in `site_packages`: cpu or cuda."""
    for soname in ("libnvidia-ml.so.1", "libcuda.so.1"):
        flags = ["-O1", "-shared", "-fPIC", f"-Wl,-Bsymbolic,-soname,{soname}"]
        subprocess.run(["gcc", *flags, HERE / "standin.c", "-o", folder / soname], check=True)
    for module in ("standin_nccl.py", f"standin_{build}_torch.py"):
        shutil.copy(HERE / module, folder)
    index_runtime(site_packages / LIBNCCL, folder / "libnccl.json", "ncclGetVersion")

    # torch runs this entry point as it is imported, so Ray's daemons pay nothing.
    metadata = folder / "standin-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: standin\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[torch.backends]\nstandin = standin_{build}_torch:install\n")

    if build == "cuda":
        [cudart] = site_packages.glob("nvidia/*/lib/libcudart.so.1?")
        index_runtime(cudart, folder / "libcudart.json", "cudaFree", "--dynamic")
    else:
        # The probe reads this file, without importing torch, to tell a CUDA build.
        version = (site_packages / "torch/version.py").read_text()
        (folder / "torch").mkdir()
        (folder / "torch/version.py").write_text(re.sub(r"(?m)^(cuda\b.* = )None", r"\1'12.9'", version))


def index_runtime(library, index, anchor, *nm_flags):
    """Records where each function of the CUDA runtime lies, counted from an exported one. NCCL links it statically."""
    listing = subprocess.check_output(["nm", "--no-sort", *nm_flags, library], text=True)
    symbols = re.findall(rf"(?m)^(\w+) [tTW] (cuda[A-Z]\w+|{anchor})(?:@|$)", listing)
    places = {name: int(place, 16) for place, name in symbols}
    offsets = {name: place - places[anchor] for name, place in places.items() if name.startswith("cuda")}
    index.write_text(json.dumps({"anchor": anchor, "offsets": offsets}))
