"""PyTorch training that you can kill at any moment: the resumed run ends on the same bits.

Start with `Run` and its `fit` method, give it data with `Loader`, and look at a run with `read`.
"""

import lazy_loader

# torch takes seconds to import, and reading a run's status does not need it. So each name in __init__.pyi is imported
# when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
