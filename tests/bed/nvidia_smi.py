#!/usr/bin/python3 -S
"""Stands in for nvidia-smi's CSV queries. The hardware is described in a JSON file beside it."""

import json
import sys
import time

with open(f"{sys.argv[0]}.json") as file:
    hardware = json.load(file)
if hardware["failure"] == "hang":
    time.sleep(600)
if hardware["failure"]:
    status, text = hardware["failure"]
    print(text)
    sys.exit(status)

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
