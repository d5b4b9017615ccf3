"""PyTorch parameters, tensors and modes that are defined with one decorator and compose."""

from .errors import SubclassError as SubclassError
from .flat import *
from .linalg import *
from .models.annotating import *
from .models.checkpoints import *
from .models.exposing import *
from .models.manifests import *
from .models.preserving import *
from .models.rewrapping import *
from .models.summaries import *
from .modes import *
from .parameters import *
from .testing import *
from .training import *
from .wrappers import *
