#!/usr/bin/python3 -S
"""Stands in for nvidia-smi's CSV queries and its `topo -m`. The hardware is described in a JSON file beside it."""

import json
import sys
import time

with open(f"{sys.argv[0]}.json") as file:
    hardware = json.load(file)

time.sleep(hardware["seconds"])
if hardware["failure"]:
    status, text = hardware["failure"]
    print(text)
    sys.exit(status)

if sys.argv[1:] == ["topo", "-m"]:
    names, link = [f"GPU{gpu['index']}" for gpu in hardware["gpus"]], "NV18" if hardware["nvlink"] else "PHB"
    print("\t\x1b[4m" + "\t".join([*names, "CPU Affinity", "NUMA Affinity", "GPU NUMA ID"]) + "\x1b[0m")
    for name in names:
        print("\t".join([name, *(" X " if other == name else link for other in names), "0-1", "0", "", "N/A"]))
    print("\nLegend:\n\n  X    = Self")
    sys.exit()

options = dict(argument.partition("=")[::2] for argument in sys.argv[1:])
if "--query-gpu" in options:
    fields, rows = options["--query-gpu"].split(","), hardware["gpus"]
else:
    fields = options["--query-compute-apps"].split(",")
    rows = [{"gpu_uuid": hardware["gpus"][app["gpu"]]["uuid"], **app} for app in hardware["apps"]]

for field in fields:
    if rows and field not in rows[0]:
        print(f'Field "{field}" is not a valid field to query.\n')
        sys.exit(2)

style = options["--format"].split(",")
if "noheader" not in style:
    print(", ".join(fields))
for row in rows:
    values = [str(row[field]) for field in fields]
    print(", ".join(value.removesuffix(" MiB") if "nounits" in style else value for value in values))
