"""The ``domainloss`` command."""

import sys

from domainloss._extras import MissingExtraError, require
from domainloss.cli.errors import InputError


def main() -> None:
    """Run the command line. What the user can put right ends in one line and status 2, with no traceback."""
    try:
        require("the command line", cli="typer rich matplotlib")
        from domainloss.cli.app import app

        app(prog_name="domainloss")
    except (InputError, MissingExtraError) as error:
        print(f"domainloss: {error}", file=sys.stderr)
        sys.exit(2)
