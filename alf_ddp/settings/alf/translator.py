"""Translates ALF's gin files into one for alf_ddp, or lists every setting that prevents it."""

import importlib
import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from alf_ddp.common.text_files import shortened
from alf_ddp.errors import ListedInputError, describe, printable, suggest
from alf_ddp.settings.alf import simulators
from alf_ddp.settings.alf.algorithms import iterations_of, translate_algorithm
from alf_ddp.settings.alf.calls import MISSPELT, Call, Draft, Line, unknown_setting
from alf_ddp.settings.alf.reading import MOST_LISTED, AlfFiles, Statement
from alf_ddp.settings.alf.suites import translate_environment
from alf_ddp.settings.alf.table import (
    EVERYWHERE,
    FORMER_NAMES,
    TABLE,
    USED_WITHIN,
    Kind,
    settings_of,
)
from alf_ddp.settings.gin_files import matches_of, parameters_of
from alf_ddp.settings.imports import ImportFolders

_UNUSED = "ALF does not use it in this run either"


class Translation(NamedTuple):
    """A gin file in our names.

    Attributes:
        origins: for each line of `text`, where the user wrote what it comes from.
        remarks: its comments alone, each with the name of its setting.
        summary: a few lines for the console.
    """

    text: str
    origins: list[str]
    remarks: str
    summary: str


def translate(
    files: Sequence[str],
    params: Sequence[str],
    imports: ImportFolders,
    needs_simulator: bool = True,
) -> Translation:
    """Translates ALF's gin files and parameters.

    This imports the modules that the files import, except ALF itself, and builds their environment
    once.

    Args:
        needs_simulator: if False, an environment whose simulator comes with an extra is not built.

    Raises:
        InputError: with a list of everything that cannot be translated.
    """
    draft = Draft(read := AlfFiles(files, params), needs_simulator=needs_simulator)
    draft.obstacles.update(read.faults.items())
    imports.folders += [x for x in dict.fromkeys(read.folders) if x not in imports.folders]
    with imports.searched():
        for statement in read.imports:
            _import(draft, statement)
        trainer = Call(draft, "TrainerConfig")
        slots = (task := translate_environment(trainer)).slots
        translate_algorithm(trainer, task)
        _put_seed_and_reports(trainer, slots)
        for statement in read.bindings.values():
            if not statement.is_used:
                _account_for(draft, statement)
    name = printable(Path(files[-1]).name)
    if draft.obstacles:
        raise ListedInputError(_refusal(name, draft))
    return _written(name, draft)


def _import(draft: Draft, statement: Statement) -> None:
    try:
        importlib.import_module(statement.selector)
    except Exception as error:
        if not draft.needs_simulator and statement.selector.split(".")[0] in simulators.MODULES:
            return
        draft.obstacles[statement] = f"{describe(error)}. Install it, or remove the import."


def _put_seed_and_reports(trainer: Call, slots: int) -> None:
    trainer.copy()
    seed = trainer.get("random_seed")
    trainer.put("random_seed", value=seed or 0, noted=seed is None)
    iterations = iterations_of(trainer, slots)
    reports = [("summary_interval", "num_summaries")]
    if trainer.get("evaluate"):
        reports.insert(0, ("eval_interval", "num_evals"))
        trainer.put("num_eval_episodes")
    for interval, number in reports:
        if iterations < math.inf and trainer.get(number):
            trainer.put(number, value=math.ceil(iterations / trainer.get(number)))
        else:
            trainer.put(interval)
    trainer.put("summarize_grads_and_vars", noted=trainer.get("summarize_grads_and_vars"))


def _account_for(draft: Draft, statement: Statement) -> None:
    """Keeps, ignores or refuses a statement that the translation has not used."""
    owner, settings = statement.owner, settings_of(statement.owner)
    newer = [name for name in settings if statement.argument in FORMER_NAMES.get(name, ())]
    argument = newer[0] if newer else statement.argument
    is_translated = any(line.name == statement.setting for line in draft.lines)
    if (statement.is_parameter and is_translated) or (
        argument not in settings and _is_ours(statement)
    ):
        _add_ours(draft, statement)
    elif owner not in TABLE:
        draft.obstacles[statement] = f"There is no {owner} here.{suggest(owner, TABLE, MISSPELT)}"
    elif argument not in settings:
        draft.obstacles[statement] = unknown_setting(owner, argument)
    elif draft.is_partial or owner in USED_WITHIN:
        draft.converted(statement, owner, argument)
        draft.ignored[statement] = settings[argument].note or _UNUSED
    elif settings[argument].kind is Kind.IGNORED:
        draft.ignored[statement] = settings[argument].note
    elif statement.is_parameter:
        used = [x for x in draft.files.bindings.values() if x.is_used and x.argument == argument]
        remedy = f" Did you mean {' or '.join(x.setting for x in used)}?" if used else ""
        draft.obstacles[statement] = f"This would have no effect, here or in ALF.{remedy}"
    else:
        draft.ignored[statement] = _UNUSED


def _add_ours(draft: Draft, statement: Statement) -> None:
    """The environment's arguments and wrappers join the translated ones; others replace theirs."""
    value, note = statement.value, ""
    for line in draft.lines:
        if line.name == statement.setting and statement.owner == "create_environment":
            if isinstance(line.value, dict) and isinstance(value, dict | None):
                value, note = line.value | (value or {}), line.note
            elif isinstance(line.value, list | tuple) and isinstance(value, list | tuple):
                value = [*value, *(each for each in line.value if each not in value)]
    draft.add(statement.setting, value, note, statement)


def _is_ours(statement: Statement) -> bool:
    """Whether the statement sets an argument of a class that gin knows here.

    That may be a class of alf_ddp, a wrapper or a class of the user's.
    """
    matches = matches_of(statement.selector)
    return len(matches) == 1 and statement.argument in parameters_of(matches[0])


def _refusal(name: str, draft: Draft) -> str:
    lines = [f"{name} is ALF's, and cannot be translated until these are changed or removed."]
    listed = _in_order(draft.obstacles)[:MOST_LISTED]
    for why, statements in _by_reason({what: draft.obstacles[what] for what in listed}).items():
        lines += ["", *(f"  {each}" for each in statements), f"    -> {shortened(why, most=400)}"]
    if len(draft.obstacles) > MOST_LISTED:
        lines += ["", f"There are {len(draft.obstacles) - MOST_LISTED:,} more."]
    return "\n".join(lines)


def _in_order(reasons: Mapping[Any, str]) -> list[Any]:
    return sorted(reasons, key=lambda each: getattr(each, "number", math.inf))


def _by_reason(reasons: Mapping[Any, str]) -> dict[str, dict[str, None]]:
    """The statements as text, each once, and in the order in which they were read."""
    groups: dict[str, dict[str, None]] = {}
    for what in _in_order(reasons):
        groups.setdefault(reasons[what], {})[printable(str(what))] = None
    return groups


def _written(name: str, draft: Draft) -> Translation:
    last = {line.name: line for line in draft.lines}
    kept = [line for line in last.values() if line.origin or line.note or not _is_default(line)]
    head = _comment(f"Translated from ALF's {name}. {EVERYWHERE}")
    rows = [(text, name) for text in head]
    if draft.files.imports:
        rows += [("", name), *((f"import {x.selector}", x.place) for x in draft.files.imports)]
    for group in _by_owner(kept):
        rows.append(("", name))
        for line in group:
            place = line.origin.place if line.origin else f"{name}, by ALF's defaults"
            rows += [(x, place) for x in (*_comment(line.note), f"{line.name} = {line.value!a}")]
    tail = [text for note in dict.fromkeys(draft.notes) for text in ("", *_comment(note))]
    for why, statements in _by_reason(draft.ignored).items():
        tail += ["", f"# Ignored ({why}):", *(f"#   {each}" for each in statements)]
    texts, origins = zip(*rows, *((text, name) for text in tail), strict=True)

    notes = [text for x in kept if x.note for text in _comment(f"{x.name}: {x.note}")]
    summary = f"{name} is ALF's, so it was translated. The run's config.gin says what differs."
    if draft.ignored:
        ignored = sorted(draft.ignored, key=lambda each: each.number)
        names = dict.fromkeys(each.setting for each in ignored)
        summary += f"\nIgnored, as they do not change the learning: {printable(', '.join(names))}."
    remarks = "\n".join([*head, "", *notes, *tail, "", ""])
    return Translation("\n".join(texts) + "\n", list(origins), remarks, summary)


def _by_owner(lines: Sequence[Line]) -> list[list[Line]]:
    groups: dict[str, list[Line]] = {}
    for line in lines:
        groups.setdefault(line.name.rpartition(".")[0], []).append(line)
    return [groups[x] for x in sorted(groups, key=lambda x: x == "TrainerConfig")]


def _is_default(line: Line) -> bool:
    selector, _, argument = line.name.rpartition("/")[2].rpartition(".")
    return bool(parameters_of(matches_of(selector)[0])[argument].default == line.value)


def _comment(text: str) -> list[str]:
    return textwrap.wrap(printable(text), 100, initial_indent="# ", subsequent_indent="# ")
