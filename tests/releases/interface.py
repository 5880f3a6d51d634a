"""Describes the public interface as plain data, and finds what would break a release's programs."""

import dataclasses
import inspect
import tempfile
from importlib import import_module
from unittest import mock

import gin
from absl import flags

from tests.commands import train_gin

PACKAGES = [
    "alf_ddp",
    *("alf_ddp.adaptive", "alf_ddp.algorithms", "alf_ddp.distributed", "alf_ddp.environments"),
    *("alf_ddp.comparison", "alf_ddp.networks", "alf_ddp.policies", "alf_ddp.training"),
]
COMMANDS = ["train", "compare", "evaluate", "export", "launch"]

_PROTOCOLS = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__next__"}
_POSITIONAL = ("positional_only", "positional_or_keyword")
# Lists that may gain entries. All other facts without a rule of their own must stay equal.
_GROWING = ("bases", "dataclass_fields", "choices", "selectors", "bindable")


def describe_interface(with_foreign=False):
    """Facts by name. `with_foreign` adds the members that only other libraries' classes define."""
    with tempfile.TemporaryDirectory() as folder:  # the command is what registers the gin names
        train_gin(folder, "ac_cartpole.gin", "TrainerConfig.num_iterations=1")
    public = {
        f"{package}.{name}": getattr(import_module(package), name)
        for package in PACKAGES
        for name in import_module(package).__all__
    }
    return describe(public, with_foreign) | _flags() | _gin_names()


def describe(public, with_foreign=False):
    facts = {}
    for name, thing in public.items():
        if not inspect.isclass(thing):
            facts[name] = _call(thing) if callable(thing) else {"value": _text(thing)}
            continue
        facts[name] = _class(thing, public)
        owners = [base for base in thing.__mro__ if with_foreign or _is_ours(base)]
        for member in sorted({member for owner in owners for member in vars(owner)}):
            if not member.startswith("_") or member in _PROTOCOLS:
                facts[f"{name}.{member}"] = _member(thing, member)
    return facts


def breaches(released, current):
    """A line for each way in which a program written for `released` could fail on `current`."""
    found = []
    for name, old in released.items():
        if name not in current:
            found.append(f"{name} is gone")
            continue
        for fact, before in old.items():
            found += [f"{name}: {line}" for line in _changes(fact, before, current[name].get(fact))]
    return found


def _changes(fact, before, now):
    if now is None:
        return [f"no longer has its {fact}"]
    if fact == "parameters":
        return _parameter_changes(before, now)
    if fact == "abstract":
        return [f"subclasses must now define {name}" for name in now if name not in before]
    if fact in _GROWING:
        return [f"{entry} is no longer among its {fact}" for entry in before if entry not in now]
    return [] if before == now else [f"its {fact} changed from {before} to {now}"]


def _parameter_changes(before, now):
    """Each parameter is its name, its kind and, if it has one, its default."""
    kinds_before, kinds_now = ([kind for _, kind, *_ in side] for side in (before, now))
    by_name = {name: (index, kind, default) for index, (name, kind, *default) in enumerate(now)}
    for index, (name, kind, *default) in enumerate(before):
        if kind.startswith("var_"):
            if kind not in kinds_now:
                yield f"{name} is gone"
            elif kind == "var_positional" and kinds_now.index(kind) != kinds_before.index(kind):
                yield f"{name} has moved"
        elif name not in by_name:
            yield f"{name} is gone"
        else:
            index_now, kind_now, default_now = by_name[name]
            if kind_now not in (kind, "positional_or_keyword"):
                yield f"{name} is now {kind_now}"
            elif kind in _POSITIONAL and index_now != index:
                yield f"{name} has moved"
            if default and not default_now:
                yield f"{name} is now required"
            elif default and default != default_now:
                yield f"the default of {name} changed from {default[0]} to {default_now[0]}"
    known = {name for name, *_ in before}
    for name, kind, *default in now:
        if name not in known and not default and not kind.startswith("var_"):
            yield f"{name} is new and required"


def _class(kind, public):
    bases = [name for name, base in public.items() if base in kind.__mro__]
    # Programs also rely on an error being a ValueError, or a network a torch Module.
    bases += [
        f"{_library(base)}.{base.__name__}"
        for base in kind.__mro__[:-1]
        if _library(base) in ("builtins", "gymnasium", "torch")
    ]
    facts = {"bases": bases, "abstract": sorted(getattr(kind, "__abstractmethods__", ()))}
    if hasattr(kind, "_fields"):
        facts["tuple_fields"] = list(kind._fields)
    if dataclasses.is_dataclass(kind):
        facts["dataclass_fields"] = [f.name for f in dataclasses.fields(kind) if f.name[0] != "_"]
    is_builtin = issubclass(kind, BaseException) and not inspect.isfunction(kind.__init__)
    return facts if is_builtin else facts | _call(kind)


def _member(kind, name):
    found = inspect.getattr_static(kind, name)
    if inspect.isfunction(found):  # without self, whose name no caller gives
        return {"kind": "method", "parameters": _call(found)["parameters"][1:]}
    if isinstance(found, staticmethod | classmethod):
        return {"kind": "method"} | _call(getattr(kind, name))
    if isinstance(found, property) and found.fset:
        return {"kind": "attribute", "writable": True}
    return {"kind": "attribute"} | ({} if hasattr(found, "__get__") else {"value": _text(found)})


def _call(function):
    parameters = inspect.signature(function).parameters.values()
    return {
        "parameters": [
            [p.name, p.kind.name.lower(), *([] if p.default is p.empty else [_text(p.default)])]
            for p in parameters
        ]
    }


def _text(value):
    """As `repr`, but without the module in which a class or function is defined."""
    if isinstance(value, tuple):
        return f"({', '.join(map(_text, value))})"
    return f"@{value.__name__}" if hasattr(value, "__name__") else repr(value)


def _library(kind):
    return kind.__module__.partition(".")[0]


def _is_ours(kind):
    return _library(kind) in ("alf_ddp", "tests")


def _flags():
    facts = {}
    for command in COMMANDS:
        # A command hands its arguments to its flags, wherever it keeps those.
        parse = flags.FlagValues.__call__
        with mock.patch.object(flags.FlagValues, "__call__", autospec=True) as spy:
            spy.side_effect = parse
            assert import_module(f"alf_ddp.{command}").main([]) == 2
        values = spy.call_args.args[0]
        for name in values:
            flag = values[name]
            entry = {"type": flag.flag_type(), "default": repr(flag.default)}
            if choices := getattr(flag.parser, "enum_values", None):
                entry["choices"] = list(choices)
            facts[f"{command} --{name}"] = entry
    return facts


def _gin_names():
    facts, registry = {}, gin.config._REGISTRY
    for selector, entry in sorted(registry.items()):
        if selector.startswith(("alf_ddp.", "gymnasium.")):
            spellings = [selector.split(".", n)[-1] for n in range(selector.count(".") + 1)]
            # A name that has become ambiguous selects nothing.
            unique = [s for s in spellings if registry.matching_selectors(s) == [selector]]
            facts[f"@{selector}"] = {"selectors": unique}
            if selector.startswith("alf_ddp."):
                facts[f"@{selector}"]["bindable"] = [
                    name
                    for name, kind, *_ in _call(entry.wrapped)["parameters"]
                    if not kind.startswith("var_") and _is_bindable(f"{selector}.{name}")
                ]
    gin.clear_config()
    return facts


def _is_bindable(setting):
    try:
        gin.bind_parameter(setting, None)
    except ValueError:
        return False
    return True
