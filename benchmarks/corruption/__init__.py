"""Gives awkward inputs to each library, and compares what comes back with the right value."""

import importlib
from types import SimpleNamespace

from benchmarks.corruption import buffer_faults, contract_faults, env_faults
from benchmarks.corruption.judging import outcome, shown

LIBRARIES = {
    "SB3": "stable_baselines3",
    "Gymnasium": "gymnasium",
    "cpprb": "cpprb",
    "TorchRL": "torchrl.envs",
    "obsbuf": "obsbuf",
}
SECTIONS = {
    "Shapes and types": contract_faults.faults,
    "Vector envs": env_faults.faults,
    "Buffers": buffer_faults.faults,
}


def corruption(libraries=LIBRARIES):
    for module in ("torch", *(LIBRARIES[name] for name in libraries)):
        importlib.import_module(module)  # once, and not in every trial's process
    for section, faults in SECTIONS.items():
        for fault in faults():
            yield SimpleNamespace(
                section=section,
                name=fault.name,
                given=fault.given,
                right=None if fault.right is None else shown(fault.right),
                did={name: outcome(fault, name) for name in libraries},
            )
