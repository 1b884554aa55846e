"""The operators of a quantized tensor. Importing this registers them."""

from . import copies as copies
from . import products as products
from . import sharding as sharding
from . import views as views
from . import writing as writing
