"""Give it the maths of a tensor operator; it returns a checked, fast kernel.

The public names are in `public.py`. They load on first use, because importing TVM takes seconds.
"""

import gc
import importlib
import importlib.util
import os
import sys
import time
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .public import *  # noqa: F403

IMPORTED_AT = time.time()  # Source that is newer may not be the code that runs.
__version__ = "0.2.0"
sys.modules[__name__].__path__.append(os.path.join(os.path.dirname(__file__), "ansor_paths"))


_FROM_RELAY = (
    "is_auto_scheduler_enabled", "remove_index_check", "rewrite_compute_body",
    "rewrite_tensor_shape",
)  # fmt: skip


def _refuse_shadows() -> None:
    for name, marker in (("measure", "zygote.py"), ("cost_models", "schema.py")):
        spec = importlib.util.find_spec(name)
        if (
            spec
            and spec.origin
            and not os.path.exists(os.path.join(os.path.dirname(spec.origin), marker))
        ):
            message = f"{spec.origin} hides searchpolicy's package {name!r}: rename it."
            if os.path.basename(sys.argv[0] if sys.argv else "") not in ("-m", "searchpolicy"):
                raise ImportError(message)
            print(f"searchpolicy: {message}", file=sys.stderr)
            raise SystemExit(2)


_refuse_shadows()


def _public() -> ModuleType:
    collects = gc.isenabled()
    gc.disable()  # Imports leave little garbage, and looking for it takes a tenth of their time.
    try:
        return importlib.import_module(".public", __name__)
    finally:
        if collects:
            gc.enable()


def __getattr__(name: str) -> Any:
    if name in _FROM_RELAY:
        return getattr(importlib.import_module(".relay_integration", __name__), name)
    if name == "__all__" or not name.startswith("__"):
        if name != "__all__" and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f".{name}", __name__)
        public = _public()
        if name == "__all__" or name in public.__all__:
            return getattr(public, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__getattr__("__all__")})
