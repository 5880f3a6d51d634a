"""Lets one entry of a docstring describe several arguments, as in `seeds, parallel_seeds: ...`."""

import re

import griffe

SHARED = re.compile(r"^    (\w+(?:, \w+)+): (.*(?:\n {8}.*)*)", re.M)


class SharedEntries(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = SHARED.sub(_one_for_each, obj.docstring.value)


def _one_for_each(entry: re.Match[str]) -> str:
    return "\n".join(f"    {name}: {entry[2]}" for name in entry[1].split(", "))
