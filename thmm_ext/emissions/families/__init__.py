"""One file or folder for each family of emissions. A class here that names its `DISTRIBUTIONS` is found by itself."""

import pkgutil
from importlib import import_module

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    import_module(_module.name)
