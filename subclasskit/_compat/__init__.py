"""Every private torch name that the package uses, and every difference between torch versions.

The names of the modules below are used as `_compat.name`. `callers`, `distributed`, `inductor`,
`opinfo` and `transformers` are imported by their own names, so that their users are easy to find.
"""

# ruff: noqa: F403
from .autograd import *
from .backends import *
from .bookkeeping import *
from .data import *
from .decompositions import *
from .dispatcher import *
from .dynamo import *
from .eval_frame import *
from .forward_hooks import *
from .function_modes import *
from .identity import *
from .module import *
from .optim import *
from .pytree import *
from .replication import *
from .rnn import *
from .silent_mode import *
from .tensor import *
from .tracing import *
