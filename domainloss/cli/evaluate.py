"""``domainloss eval``: a causal language model's loss on each domain."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.progress import Progress

from domainloss._extras import require
from domainloss.cli import EXTRAS
from domainloss.cli.options import names_in

_Dtype = Literal["auto", "float32", "bfloat16", "float16"]


def evaluate(
    model: Annotated[str, typer.Argument(help="A Hugging Face causal model: its name on the hub, or its folder.")],
    data: Annotated[
        Path, typer.Argument(help="One folder per domain (JSON Lines, text or MDS), or one JSON Lines file.")
    ],
    seq_len: Annotated[
        int | None, typer.Option(min=1, help="Inputs per window. By default the model's context, up to 4,096.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON, and nothing else.")] = False,
    domains: Annotated[str | None, typer.Option(metavar="A,B", help="Score only these, in this order.")] = None,
    domain_key: Annotated[
        str, typer.Option(metavar="FIELD", help="The domain's field in one JSON Lines file, such as meta.source.")
    ] = "domain",
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Full windows per batch. By default, about 2,048 tokens.")
    ] = None,
    dtype: Annotated[_Dtype, typer.Option(help="auto is the checkpoint's on a GPU, and float32 on a CPU.")] = "auto",
    token_dtype: Annotated[str, typer.Option(metavar="TYPE", help="How MDS tokens were written.")] = "uint16",
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with the model.")
    ] = False,
) -> None:
    """Score a model on each domain: loss, standard error, perplexity, bits per byte and tokens.

    Each document is scored alone, after a BOS token. For several GPUs: torchrun --nproc_per_node 8 -m domainloss eval
    """
    only = names_in(domains, "--domains")
    require("domainloss eval", **EXTRAS["eval"])
    from domainloss.evaluation.corpus import open_corpus
    from domainloss.evaluation.folders import describe_skipped

    # The data comes first: a broken line should not wait for a model to load.
    with _stdout_to_stderr(), open_corpus(data, only, domain_key, token_dtype) as corpus:
        from domainloss._ranks import world
        from domainloss.evaluation.model import load_model
        from domainloss.evaluation.scoring import process_group, score

        here = world()
        with process_group() as device:
            loaded = load_model(model, device, dtype, seq_len, corpus.tokenized, trust_remote_code)
            if here.rank == 0:
                ranks = f", {here.size} ranks" if here.size > 1 else ""
                setting = f"{str(loaded.network.dtype).removeprefix('torch.')} on {device.type}{ranks}"
                parameters = loaded.network.num_parameters()
                print(f"{model}: {parameters:,} parameters, {setting}, windows of {loaded.seq_len:,}")
                if corpus.skipped:
                    print(describe_skipped(corpus.skipped))
            with Progress(console=Console(stderr=True), disable=here.rank > 0, redirect_stdout=False) as progress:
                task = progress.add_task("Scoring", total=corpus.size / here.size)
                report = score(loaded, corpus, batch_size, lambda size: progress.advance(task, size))
                progress.update(task, completed=corpus.size)
    if here.rank == 0:
        print(json.dumps(report.to_dict(), indent=2, allow_nan=False) if as_json else report)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep standard output for the report. The file descriptor is redirected too, since gloo prints from C++."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
