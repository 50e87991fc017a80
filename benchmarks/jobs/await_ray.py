"""The end of the hand-written script: has a job accepted, and waits until all nodes are alive."""

import json
import sys
import time
from urllib.request import Request, urlopen


def ask(path, body=None):
    request = Request(f"http://127.0.0.1:8265{path}", body, {"Authorization": "Bearer benchmark"})
    for _ in range(600):
        try:
            return json.load(urlopen(request, timeout=60))
        except OSError:
            time.sleep(0.1)
    sys.exit(f"{path} never answered")


ask("/api/jobs/", b'{"entrypoint": "true"}')
for _ in range(1200):
    if sum(node["state"] == "ALIVE" for node in ask("/api/v0/nodes")["data"]["result"]["result"]) == int(sys.argv[1]):
        sys.exit(0)
    time.sleep(0.1)
sys.exit("some nodes never joined")
