"""Posts a job's event to the webhook in $HOOK, such as Slack's. Unlike with curl, the URL is in no command line.

raybootstrap submit --notify 'python post.py' --env HOOK -- python train.py
"""

import os
import sys
import urllib.request

request = urllib.request.Request(os.environ["HOOK"], sys.stdin.buffer.read(), {"Content-Type": "application/json"})
urllib.request.urlopen(request, timeout=20).close()
