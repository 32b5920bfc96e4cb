"""``with_domains`` on real ``StreamingDataset``s. A row's first token says which stream it was written to."""

import itertools
import pickle

import numpy as np
import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader

streaming = pytest.importorskip("streaming")

from domainloss.adapters.composer import DomainLossMonitor  # noqa: E402
from domainloss.adapters.streaming import with_domains  # noqa: E402
from tests.adapters.composer_run import DOMAINS, Witness, logged, trainer  # noqa: E402

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("ignore")]

SIZES = {"web": 11, "code": 1, "rare": 6}


class Tokens(streaming.StreamingDataset):
    """Drops the other columns and gives a bare tensor, as llm-foundry's text dataset does."""

    def __getitem__(self, index):
        return torch.tensor(super().__getitem__(index)["tokens"].astype(np.int64))


class Rows(Tokens):
    def __getitem__(self, index):
        row = super().__getitem__(index)
        return {"input_ids": row, "labels": row.clone(), "truth": int(row[0]) // 8}


@pytest.fixture
def opened(tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())

    def open_streams(kind=Rows, names=DOMAINS, repeat=1, **options):
        folder, random = next(folders), np.random.default_rng(0)
        for name in names:
            columns = {"tokens": "ndarray:int32", "source": "str"}
            with streaming.MDSWriter(out=str(folder / name), columns=columns, size_limit=512) as out:
                for row in random.integers(8, size=(SIZES[name], 8), dtype=np.int32) + 8 * DOMAINS.index(name):
                    out.write({"tokens": row, "source": name})
        streams = [streaming.Stream(local=str(folder / name), repeat=repeat) for name in names]
        return kind(streams=streams, batch_size=2, num_canonical_nodes=1, **options)

    return open_streams


def rows(dataset, **options):
    return [row for batch in DataLoader(dataset, 2, **options) for row in batch["input_ids"].tolist()]


@pytest.mark.parametrize("workers", [0, 2])
def test_every_sample_has_its_stream_and_the_order_is_unchanged(opened, workers):
    options = {"shuffle": True, "shuffle_seed": 3, "repeat": 1.5}
    batches = list(DataLoader(with_domains(opened(**options), DOMAINS), 2, num_workers=workers))
    ids = torch.cat([batch["domain"] for batch in batches]).tolist()
    assert ids == torch.cat([batch["truth"] for batch in batches]).tolist()
    assert set(ids) == {0, 1, 2}
    assert torch.cat([batch["input_ids"] for batch in batches]).tolist() == rows(opened(**options), num_workers=workers)


def test_it_resumes_from_the_state_of_an_untagged_dataset(opened):
    plain, tagged = opened(shuffle=True), with_domains(opened(shuffle=True), DOMAINS)
    assert isinstance(tagged, Rows)
    whole, state = rows(plain), plain.state_dict(6, True)
    tagged.load_state_dict(state)
    assert rows(tagged) == whole[6:]
    assert tagged.state_dict(6, True) == state


def test_every_kind_of_index_is_tagged(opened):
    data = with_domains(opened(streaming.StreamingDataset), DOMAINS)
    assert [DOMAINS[sample["domain"]] for sample in data[:]] == [name for name in DOMAINS for _ in range(SIZES[name])]
    for samples in (data[-8:-5], data[[10, -7, 12]], data[np.arange(10, 13)]):
        assert [(sample["source"], sample["domain"]) for sample in samples] == [("web", 0), ("code", 1), ("rare", 2)]


def test_a_bare_tensor_becomes_input_ids_also_after_pickling_as_for_spawned_workers(opened):
    data = with_domains(opened(Tokens), DOMAINS)
    copy = pickle.loads(pickle.dumps(data))
    assert isinstance(copy, Tokens)
    assert (copy[11]["domain"], copy[11]["input_ids"].tolist()) == (1, Tokens.__getitem__(data, 11).tolist())


def test_a_column_is_replaced_only_if_it_names_the_stream(opened):
    data = with_domains(opened(streaming.StreamingDataset), ["web", "code", "wiki"], domain_key="source")
    assert data[11]["source"] == 1
    with pytest.raises(ValueError, match="'wiki' already has 'rare' under 'source'"):
        data[12]


def test_bad_arguments_are_refused_and_leave_the_dataset_alone(opened):
    data = opened()
    for names, message in [(["web", "code"], "each of the 3 streams"), (["web", "web", "code"], "twice")]:
        with pytest.raises(ValueError, match=message):
            with_domains(data, names)
    assert "domain" not in data[0]
    with pytest.raises(TypeError, match="StreamingDataset, but got a list"):
        with_domains([], DOMAINS)


def test_the_monitor_matches_streams_by_name(opened):
    def loader(names):
        return DataLoader(with_domains(opened(names=names, shuffle=True), names), 2)

    witness, monitor = Witness("truth"), DomainLossMonitor(["code", "rare", "web"])
    loaders = {"train_dataloader": loader(DOMAINS), "eval_dataloader": loader(["rare", "web"])}
    run = trainer(callbacks=[witness, monitor], max_duration="9ba", **loaders)
    run.fit()
    for label, names in {"train": DOMAINS, "eval": ["rare", "web"]}.items():
        for name in names:
            assert logged(run)[f"metrics/{label}/{name}_LanguageCrossEntropy"] == approx(witness.losses(label, name))
    run.close()

    for monitor, message in [
        (DomainLossMonitor(["web", "code"]), "'rare'"),
        (DomainLossMonitor(DOMAINS, "set"), "key"),
    ]:
        run = trainer(callbacks=[monitor], **loaders)
        with pytest.raises(ValueError, match=message):
            run.fit()
        assert run.state.timestamp.batch == 0
        run.close()


def test_llm_foundrys_monitor_follows_a_loader_that_is_swapped_between_epochs(opened):
    from composer import Callback

    from domainloss.adapters import foundry

    first, second = (DataLoader(with_domains(opened(names=names), names), 2) for names in (DOMAINS, DOMAINS[::-1]))

    class Curriculum(Callback):
        def epoch_end(self, state, logger):
            state.set_dataloader(second, "train")
            state.train_dataloader = second

    witness = Witness("truth")
    callbacks = [witness, Curriculum(), foundry.DomainLossMonitor(DOMAINS)]
    run = trainer(callbacks=callbacks, train_dataloader=first, eval_dataloader=None, max_duration="2ep")
    run.fit()
    assert min(step for step in witness.losses("train", "rare") if step >= 9) == 9
    for name in DOMAINS:
        assert logged(run)[f"metrics/train/{name}_LanguageCrossEntropy"] == approx(witness.losses("train", name))
    run.close()
