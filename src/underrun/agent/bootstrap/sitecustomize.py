"""Loads underrun's agent once this process imports torch, then runs the next `sitecustomize`.

Every Python under an enrolled job runs this file, so it keeps to syntax that all of them parse.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))

if sys.version_info >= (3, 9) and os.environ.get("UNDERRUN_DISABLE", "") in ("", "0"):
    try:  # noqa: SIM105
        __import__("_underrun.agent", fromlist=["enrol"]).enrol()
    except Exception:
        pass

sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
_this = sys.modules.pop(__name__)
try:
    # When there is no other, `site` ignores the ImportError as it would have without us.
    __import__(__name__)
finally:
    sys.modules.setdefault(__name__, _this)
