"""Changes to an engine's private names. A name that has moved stops the engine."""

import sys
from collections.abc import Callable
from functools import wraps
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


def find(owner: Any, name: str) -> Any:
    """`owner` is an object, or the dotted name of one."""
    try:
        return getattr(resolve_name(owner) if isinstance(owner, str) else owner, name)
    except (ImportError, AttributeError) as error:
        where = owner if isinstance(owner, str) else type(owner).__name__
        raise ImportError(
            f"rtp_llm_mori could not attach: it relies on {where}.{name} ({error}); "
            "use a release of the engine that its manual lists"
        ) from error


def wrap(owner: Any, name: str, around: Function) -> None:
    """Calls now go to `around(stock, *args, **kwargs)`, also from modules that have imported the function."""
    stock = find(owner, name)

    @wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs)

    owner = resolve_name(owner) if isinstance(owner, str) else owner
    setattr(owner, name, wrapped)
    if isinstance(owner, ModuleType):
        for module in list(sys.modules.values()):
            if isinstance(module, ModuleType) and vars(module).get(name) is stock:
                setattr(module, name, wrapped)


def override(instance: object, members: type) -> None:
    """Give `instance` a subclass with these members. It keeps the name, on which the engines' loaders branch."""
    stock = type(instance)
    instance.__class__ = type(stock.__name__, (stock,), _own(members))


def check_overrides(base: str, members: type) -> None:
    """A member that the engine has renamed would override nothing."""
    for name in _own(members):
        find(base, name)


def _own(members: type) -> dict[str, Any]:
    return {name: member for name, member in vars(members).items() if not name.startswith("__")}
