"""`PyLayer` under Paddle's package, where released pickles find it too."""

from framework.func.custom.pylayer import PyLayer as PyLayer
from framework.func.custom.pylayer import PyLayerContext as PyLayerContext
