"""Another name for `stoker.addons`."""

from stoker.addons import *  # noqa: F403
from stoker.addons import __all__ as __all__
