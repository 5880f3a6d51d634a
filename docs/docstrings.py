"""Prepares the source for the API reference."""

import re

import griffe

SHARED = re.compile(r"^    (\w+(?:, \w+)+): (.*(?:\n {8}.*)*)", re.M)


class SharedEntries(griffe.Extension):
    """Lets one entry describe several arguments, as in `seeds, parallel_seeds: ...`."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = SHARED.sub(_one_for_each, obj.docstring.value)


class PlainDefaults(griffe.Extension):
    """Shows a default that is a private constant by its value."""

    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        for parameter in func.parameters:
            name = str(parameter.default)
            if name.startswith("_") and name in func.module.members:
                parameter.default = func.module[name].value


def _one_for_each(entry: re.Match[str]) -> str:
    return "\n".join(f"    {name}: {entry[2]}" for name in entry[1].split(", "))
