"""Python imports this as a rank's child starts, since its folder is first in PYTHONPATH."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec

_STARTS = {
    "SHARDCHECK_CHILD": "shardcheck.adoption.children.main",
    "SHARDCHECK_PROTECTION": "shardcheck.protection.inside",
}
_here = os.path.dirname(__file__)
sys.path[:] = [folder for folder in sys.path if folder != _here]
for _variable, _module in _STARTS.items():
    if _variable in os.environ and find_spec("shardcheck"):  # It may be another Python.
        import_module(_module).start()

_ours = sys.modules.pop(__name__)
try:
    import_module(__name__)  # The one that this hides.
except ModuleNotFoundError as error:
    if error.name != __name__:
        raise
    sys.modules[__name__] = _ours
