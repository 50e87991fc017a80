"""By hand, from a checkout: python3 -m raybootstrap.onhost.probe"""

import json
import sys

from raybootstrap.onhost.probe import gather
from raybootstrap.onhost.rpc.session import Session

print(json.dumps(gather(Session({}, "by-hand", "localhost"), own_python=sys.executable), indent=1))
