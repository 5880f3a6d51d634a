"""Print an ALF gin file with alf_ddp's names, and a comment wherever the meaning differs.

usage: python -m alf_ddp.convert FILE... [--gin_param 'Name.argument=value'] > ours.gin
"""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from absl import flags

from alf_ddp.command import find_users_modules, import_torch, run_command
from alf_ddp.errors import InputError, printable

_FLAGS = flags.FlagValues()
flags.DEFINE_multi_string(
    "gin_param",
    [],
    "A setting that overrides the files, written with ALF's names. May be repeated.",
    _FLAGS,
)
flags.DEFINE_bool(
    "list", False, "Convert no file, and print what each of ALF's settings becomes.", _FLAGS
)


def _convert(files: list[str]) -> None:
    if bool(files) == _FLAGS.list:
        raise InputError("Name a gin file of ALF's, or give --list.")
    find_users_modules()

    # Imported late, so that --help and a wrong flag do not wait for torch.
    import_torch()
    from alf_ddp.settings.alf import reading, table, translator
    from alf_ddp.settings.gin_files import GinTables, find_file
    from alf_ddp.settings.imports import ImportFolders

    if _FLAGS.list:
        print(table.as_markdown())
        return
    if not reading.is_alfs(files):
        paths = [find_file(name, None, "") for name in files]
        for path in paths:
            if not path.is_file():
                raise InputError(
                    f"{printable(str(path))} is a pipe or a device. Save the settings in a file."
                )
        raise InputError(
            f"{printable(str(paths[0]))} imports nothing of ALF's, so it is read in our names "
            "already and needs no conversion. If the file was written for ALF, add the line: "
            "import alf"
        )
    # Some packages of environments print as they load.
    with redirect_stdout(sys.stderr), GinTables().in_force():
        translation = translator.translate(
            files, params=_FLAGS.gin_param, imports=ImportFolders(), needs_simulator=False
        )
    print(translation.text, end="")


def main(argv: Sequence[str]) -> int:
    return run_command(_convert, _FLAGS, __doc__, argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
