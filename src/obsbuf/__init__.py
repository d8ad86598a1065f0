"""obsbuf carries observations from simulators to the learner: checked, stored once, and fast."""

from obsbuf import _compat
from obsbuf._arraydict.arraydict import ArrayDict
from obsbuf._arraydict.pytree import register_with_torch as _register_with_torch
from obsbuf._checked import CheckedEnv, On, shape_checked
from obsbuf._contract.field import Field
from obsbuf._contract.padded import Padded
from obsbuf._contract.schema import Schema
from obsbuf._datasets import DemoError, Demos, Recorder, convert
from obsbuf._datasets.convert import Conversion as Conversion
from obsbuf._datasets.episodes import Episode as Episode
from obsbuf._device.doctor import doctor
from obsbuf._errors import ContractError, DeviceError, DTypeError, ShapeError, StructureError
from obsbuf._replay.buffer import ReplayBuffer
from obsbuf._rollout.buffer import RolloutBatch, RolloutBuffer
from obsbuf._steps.batch import Batch
from obsbuf._steps.mixture import Mixture
from obsbuf._steps.priorities import Prioritized
from obsbuf._steps.pytrees import register_batches as _register_batches
from obsbuf._vector.env import VectorEnv
from obsbuf._vector.final_obs import with_final_obs

__version__ = "0.1.0"
__all__ = [
    "ArrayDict",
    "Batch",
    "CheckedEnv",
    "ContractError",
    "DTypeError",
    "DemoError",
    "Demos",
    "DeviceError",
    "Field",
    "Mixture",
    "On",
    "Padded",
    "Prioritized",
    "Recorder",
    "ReplayBuffer",
    "RolloutBatch",
    "RolloutBuffer",
    "Schema",
    "ShapeError",
    "StructureError",
    "VectorEnv",
    "convert",
    "doctor",
    "shape_checked",
    "with_final_obs",
]

for _name in (*__all__, "Conversion", "Episode"):
    globals()[_name].__module__ = __name__  # the name that pickles and tracebacks show

_compat.install()
_register_with_torch()
_register_batches(Batch, RolloutBatch)
