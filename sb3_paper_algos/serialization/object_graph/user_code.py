"""Which classes are the user's, and the objects that their modules and class bodies hold."""

import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from sb3_paper_algos.serialization.object_graph.nodes import SCALAR_TYPES

Name = tuple[str, str]  # module, qualified name
MAX_SCANNED_ITEMS = 10_000  # a longer global container is data, not a table of constants or classes
_FRAMEWORKS = {"sb3_paper_algos", "stable_baselines3", "sb3_contrib", "gymnasium", "torch", *sys.stdlib_module_names}
_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def get_name(symbol: Any) -> Name:
    if isinstance(symbol, ModuleType):
        module, name = symbol.__name__, ""
    else:
        module = str(getattr(symbol, "__module__", None))
        name = getattr(symbol, "__qualname__", None) or getattr(symbol, "__name__", "")
    return "__main__" if module == "__mp_main__" else module, str(name)  # multiprocessing's name for the script


class UserCode:
    """Everything outside the installed libraries, and the packages that define the classes of ``roots``."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._packages = {get_name(cls)[0].partition(".")[0] for root in roots for cls in type(root).__mro__}

    def __contains__(self, symbol: Any) -> bool:
        module = get_name(symbol)[0]
        if (package := module.partition(".")[0]) in _FRAMEWORKS:
            return False
        path = getattr(sys.modules.get(module), "__file__", None) or ""
        return package in self._packages or not path.startswith(_LIBRARY_DIRECTORIES)

    def iterate_variables(self, instances: Iterable[Any]) -> Iterator[tuple[Any, str, Any]]:
        """The owner, stored name and value of the class attributes and module globals behind ``instances``."""
        classes = {base: None for cls in dict.fromkeys(map(type, instances)) for base in cls.__mro__ if base in self}
        modules = {module: None for cls in classes if (module := sys.modules.get(get_name(cls)[0]))}
        for owner in [*classes, *modules]:
            for name, value in list(vars(owner).items()):
                if not name.startswith("__") and type(value) not in SCALAR_TYPES:
                    yield owner, f"{':'.join(get_name(owner))}.{name}", value

    def iterate_constants(self, instances: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        """Yield those variables, and the items of the ones that are containers."""
        for _, name, value in self.iterate_variables(instances):
            yield name, value
            if type(value) in (list, tuple, dict) and len(value) <= MAX_SCANNED_ITEMS:
                items = value.values() if type(value) is dict else value
                yield from ((f"{name}[{i}]", item) for i, item in enumerate(items) if type(item) not in SCALAR_TYPES)
