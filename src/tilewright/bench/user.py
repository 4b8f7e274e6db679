"""Loads `user_code.py` under a name outside the package.

The language takes Tilewright's own functions as they are, and keys them by identity. Only under another name does an
inline lambda take the same dispatch path as a user's, at the same cost.
"""

import importlib.machinery
import types
from collections.abc import Callable
from pathlib import Path

from tilewright.bench.timing import Contestant

_module = types.ModuleType("user_code")
importlib.machinery.SourceFileLoader("user_code", str(Path(__file__).with_name("user_code.py"))).exec_module(_module)

with_gelu: Contestant = _module.with_gelu
with_gelu_tanh: Contestant = _module.with_gelu_tanh
mlp: Contestant = _module.mlp
adder: Callable[[], Contestant] = _module.adder
gelu_operator: Callable[[], Contestant] = _module.gelu_operator
