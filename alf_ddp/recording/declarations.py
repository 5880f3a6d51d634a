"""`@recordable`, and the search for code that it does not cover."""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, overload

from torch import nn

from alf_ddp.errors import InputError

Class = TypeVar("Class", bound=Callable[..., Any])

_METHODS = "after_update", "estimate_value", "preprocess_experience"
_TORCH_LAYERS = {kind for kind in vars(nn).values() if isinstance(kind, type)}


class _Declaration(NamedTuple):
    covers_parts: bool
    methods: dict[str, Any]  # the methods at the time of decoration; empty with `covers_parts`


@overload
def recordable(kind: Class, /) -> Class: ...
@overload
def recordable(*, parts: bool) -> Callable[[Class], Class]: ...
def recordable(kind: Any = None, /, *, parts: bool = True) -> Any:
    """Marks a class as safe to record, so that its steps can be replayed without Python.

    The decorator is a promise that the class's steps depend only on their arguments, and on tensors
    that stay in place, such as parameters. Put it on an algorithm, a network, a loss or a batched
    environment. A subclass does not inherit the mark.

    The decorator also goes on the methods `after_update`, `estimate_value` and
    `preprocess_experience`, and makes the same promise for that method. `after_update` may also
    change parameters and buffers in place.

    Args:
        parts: whether the promise also covers the networks and the loss inside the class. Use False
            for a class that is given networks which others wrote. Each of those then needs the
            decorator itself.
    """

    def declare(kind: Any) -> Any:
        if inspect.isfunction(kind) and kind.__name__ in _METHODS:
            return mark(kind)
        if not isinstance(kind, type):
            raise InputError(
                "@recordable goes on a class or on the method after_update, estimate_value or "
                f"preprocess_experience, not on a {type(kind).__name__}."
            )
        methods = {} if parts else dict(inspect.getmembers(kind, inspect.isfunction))
        kind._recordable = _Declaration(parts, methods)  # type: ignore[attr-defined]
        return kind

    return declare if kind is None else declare(kind)


def mark(method: Class) -> Class:
    vars(method)["_recordable"] = True
    return method


def is_marked(method: object) -> bool:
    return hasattr(method, "_recordable")


def is_declared(kind: type) -> bool:
    """Whether the class itself has `@recordable`."""
    return "_recordable" in vars(kind)


class WithObjects(nn.Module):
    """Bundles a `module` with some plain `objects`, for a stage that uses them all."""

    def __init__(self, module: nn.Module, objects: Sequence[object]) -> None:
        super().__init__()
        self.module = module
        self.others = nn.ModuleList(each for each in objects if isinstance(each, nn.Module))
        self.objects = tuple(each for each in objects if not isinstance(each, nn.Module))


def parts_of(holder: object) -> Iterator[object]:
    """Yields `holder`, and all modules and losses within it."""
    yield holder
    for part in _children(holder):
        yield from parts_of(part)


def find_obstacle(holder: object, steps: Collection[str], is_covered: bool = False) -> str | None:
    """Returns why the methods `steps` of `holder` or of its parts cannot be recorded, or None."""
    kind = type(holder)
    declared = vars(kind).get("_recordable")
    if not (is_covered := is_covered or bool(declared and declared.covers_parts)):
        if not declared and kind not in _TORCH_LAYERS:
            return f"{kind.__name__} is not marked @recordable"
        for name in steps:
            now = getattr(kind, name, None)
            own = vars(holder).get(name)
            if (own and not is_marked(own)) or (declared and declared.methods.get(name) is not now):
                return f"{kind.__name__}.{name} has been replaced"
    obstacles = (find_obstacle(part, steps, is_covered) for part in _children(holder))
    return next(filter(None, obstacles), None)


def _children(holder: object) -> list[object]:
    if not isinstance(holder, nn.Module):
        return []
    if isinstance(holder, WithObjects):
        return [*holder.children(), *holder.objects]
    loss = vars(holder).get("loss")
    is_object = hasattr(loss, "__dict__") and inspect.isfunction(type(loss).__call__)
    # a teacher's policy is not a registered child
    borrowed = vars(holder).get("borrowed_modules", ())
    return [*holder.children(), *borrowed, *([loss] if is_object else [])]
