"""Reading through a cache of ``open_domains``. The release ran this to make the fixtures."""

import hashlib
import os

import pytest

pytest.importorskip("streaming")

from domainloss import MixtureLoader
from domainloss.adapters.streaming import open_domains
from tests.compatibility.stored import read, write

DOMAINS = ["plain", "zipped"]


def datasets(folder):
    return open_domains(folder / "cache", DOMAINS, remote=folder / "remote")


def loader(folder):
    return MixtureLoader(datasets(folder), [0.6, 0.4], 4, seed=5)


def rows(folder):
    return {name: [data[i]["input_ids"].tolist() for i in range(len(data))] for name, data in datasets(folder).items()}


def readdress(folder, root):
    """A record holds a digest of its remote's absolute path. Sets it to what the release writes under ``root``."""
    for name in DOMAINS:
        (record,) = (folder / "cache" / name).rglob("origin.json")
        write(record, read(record) | {"remote": hashlib.sha256(os.fsencode(root / "remote" / name)).hexdigest()})
