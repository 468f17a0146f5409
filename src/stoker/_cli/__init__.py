"""The command line. Exit status: 0 for success, 1 for a fault found, 2 for bad usage."""

import sys

from stoker._errors import SettingError, StokerError


def main() -> None:
    # Imported here, because every job process imports the program's main module again.
    from stoker._cli.commands import app

    try:
        app(prog_name="stoker")
    except StokerError as error:
        print(f"stoker: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SettingError) else 1)
