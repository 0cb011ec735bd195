"""A user's MindSpeed, as `--against` judges it. Importing this package imports neither torch nor anything of theirs.

checkout.py   finds the packages, without running them
loading.py    imports them in a child process, behind our stand-ins
usage.py      which stand-ins were called
extensions/   the stand-ins for what MindSpeed would compile
"""

from conformance.against.checkout import Against, Checkout, resolve
from conformance.against.errors import AgainstError, NoStandInError, why_not_checked
from conformance.against.loading import load
from conformance.against.usage import stand_ins_used

__all__ = [
    "Against",
    "AgainstError",
    "Checkout",
    "NoStandInError",
    "load",
    "resolve",
    "stand_ins_used",
    "why_not_checked",
]
