"""See `run`. Starts no Ray, and uses loopback only."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from raybootstrap.core.nccl import nccl_log
from raybootstrap.onhost.collective import MARK


def probe(out):
    text = subprocess.check_output([sys.executable, "-m", "raybootstrap.onhost.probe"], text=True)
    (out / "probe.json").write_text(text)
    query = json.loads(text)["gpu_report"].get("gpus")
    if not query or query["status"] != 0:
        sys.exit(f"The probe found no working GPU: {query or 'there is no nvidia-smi'}")
    print(query["stdout"], end="")
    return len(query["stdout"].splitlines())


def collective_test(out, name, ranks, backend="nccl", options=()):
    """`ranks` has each rank's own variables."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(len(ranks))}
    shared |= {"NCCL_SOCKET_IFNAME": "=lo", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "raybootstrap.onhost.collective", f"--backend={backend}", *options]
    logs = [out / f"{name}-rank{rank}.log" for rank in range(len(ranks))]
    processes = []
    for rank, (own, log) in enumerate(zip(ranks, logs, strict=True)):
        with log.open("w") as file:
            env = {**os.environ, **shared, "RANK": str(rank), **own}
            processes.append(subprocess.Popen(command, env=env, stdout=file, stderr=file))
    statuses = [process.wait() for process in processes]
    lines = [line for log in logs for line in log.read_text().splitlines() if line.startswith(MARK)]
    events = [json.loads(line.removeprefix(MARK)) for line in lines]
    kinds = [event["event"] for event in events]
    used = nccl_log.read(line for event in events if event["event"] == "nccl-log" for line in event["lines"])
    passed = not any(statuses) and kinds.count("done") == len(ranks) and "wrong" not in kinds
    passed = passed and (backend != "nccl" or used.interfaces == ("lo",))
    print(f"{name}: {'passed' if passed else 'FAILED'} on {backend}; {kinds.count('result')} results; {used}")
    return passed


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    each_gpu = [{"LOCAL_RANK": str(index)} for index in range(probe(out))]
    # Under different host ids, NCCL takes two ranks on one GPU for two hosts, and joins them by sockets.
    two_hosts = [{"LOCAL_RANK": "0", "NCCL_HOSTID": f"host{rank}"} for rank in (0, 1)]
    results = [collective_test(out, "each-gpu", each_gpu), collective_test(out, "two-hosts", two_hosts)]
    print(f"The output is in {out}")
    sys.exit(not all(results))
