"""The operators, methods and functions of NumPy and torch, in terms of a function's nodes.

Where the two libraries give one method different meanings, its keywords decide, and else the
library of the product's operands.
"""

from ..proxy import METHODS, Proxy
from . import elementwise as elementwise  # each fills the tables
from . import reductions as reductions
from . import views as views

for _name, _method in METHODS.items():
    setattr(Proxy, _name, _method)
