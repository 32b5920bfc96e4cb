"""The list of commands. To keep ``--help`` fast, a command imports torch and Matplotlib only when it runs."""

import typer

from domainloss.cli.demo import demo
from domainloss.cli.diagnose import diagnose

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback(epilog="Example: domainloss demo")
def _root() -> None:
    """Cross-entropy per domain, "no data" instead of NaN, and guarded updates of a data mixture."""


app.command(epilog="Example: domainloss demo --data corpus/train --output mixture.png")(demo)
app.command(epilog="Example: domainloss diagnose output/checkpoint-500 --accumulation 8")(diagnose)
