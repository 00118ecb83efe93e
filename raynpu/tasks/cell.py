"""A task that was defined in a notebook's cell or in a script has no module to import, so its class travels by value.

It goes only to processes that the user's own call starts, and is never stored with a run.
"""

import base64
import os
import sys
import zlib

from raynpu.errors import InputError

_MAIN = "__main__:"
# How a submitted job or a sweep's trial gets it.
VARIABLE = "RAYNPU_CELL_TASK"
# Linux takes 128 KB for one variable.
_MOST_CHARACTERS = 100_000


def name_of(task: type) -> str:
    if "." in task.__qualname__:
        raise InputError(f"Define the task {task.__qualname__} at the top level of a module or a cell.")
    return f"{task.__module__}:{task.__qualname__}"


def packed(name: str) -> str | None:
    if not name.startswith(_MAIN):
        return None
    import cloudpickle

    try:
        return base64.b64encode(zlib.compress(cloudpickle.dumps(find(name)))).decode()
    except Exception as error:  # Whatever an object's own way of pickling raises.
        raise InputError(f"task={name} uses a global that cannot be sent to the workers: {error}") from None


def environment_for(name: str) -> dict[str, str]:
    code = packed(name) or ""
    if len(code) > _MOST_CHARACTERS:
        raise InputError(
            f"task={name} and the globals that it uses take {len(code):,} bytes; another job can be sent "
            f"{_MOST_CHARACTERS:,}. Load the data inside `dataset`, or move the class to a module."
        )
    return {VARIABLE: code} if code else {}


def find(name: str, code: str | None = None) -> object:
    """The class that `name` stands for in this process, once any that was sent here has been taken in."""
    main, class_name = sys.modules["__main__"], name.removeprefix(_MAIN)
    if name.startswith(_MAIN) and not hasattr(main, class_name) and (code := code or os.environ.get(VARIABLE)):
        import cloudpickle

        setattr(main, class_name, cloudpickle.loads(zlib.decompress(base64.b64decode(code))))
    return getattr(main, class_name, None)
