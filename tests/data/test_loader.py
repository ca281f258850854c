import random
from itertools import count, islice

import numpy as np
import pytest
import torch
from support.ranks import run_ranks
from torch.utils import data

import instep
from instep.errors import Mismatch


class Stream(data.IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(random.sample(range(self.length), self.length))


class Augmented(data.Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        return index, torch.rand(()).item(), random.random(), np.random.rand()


class Buckets:
    def __len__(self):
        return 5

    def __iter__(self):
        return iter([[0, 1, 2], [3], [4, 5], [6, 7, 8, 9], [10, 11, 12]])


def loaders():
    """Every way to make a loader over the items 0 to 12."""
    items = list(range(13))
    own_generator = torch.Generator().manual_seed(instep.rank())
    sharded = data.DistributedSampler(items, instep.world_size(), instep.rank())
    options = {
        "shuffled": {"batch_size": 2, "shuffle": True},
        "global": {"global_batch_size": 6, "shuffle": True},
        "sampler": {"batch_size": 2, "sampler": data.RandomSampler(items)},
        "generator": {"batch_size": 2, "sampler": data.RandomSampler(items, generator=own_generator)},
        "distributed": {"batch_size": 2, "sampler": sharded},
        "batch sampler": {"batch_sampler": data.BatchSampler(data.RandomSampler(items), 2, False)},
        "buckets": {"batch_sampler": Buckets()},
    }
    made = {name: instep.DataLoader(items, collate_fn=list, **more) for name, more in options.items()}
    return made | {"stream": instep.DataLoader(Stream(13), 2, collate_fn=list)}


def joined(batches_by_rank):
    return sorted(item for batches in batches_by_rank for batch in batches for item in batch)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_item_comes_once_an_epoch_in_equally_many_steps(ranks):
    def two_epochs():
        return {
            name: (list(iter(loader)), list(iter(loader)), loader.epoch, name == "stream" or len(loader))
            for name, loader in loaders().items()
        }

    results = run_ranks(ranks, two_epochs)
    for name in results[0]:
        first, second, epochs, lengths = zip(*(result[name] for result in results), strict=True)
        assert joined(first) == joined(second) == list(range(13)), name
        assert first != second or name == "buckets", name
        assert set(epochs) == {2}
        assert {len(batches) for batches in first} == {len(first[0]) if name == "stream" else lengths[0]}


@pytest.mark.parametrize(("before", "after"), [(2, 2), (2, 3), (3, 1)])
def test_a_restored_loader_gives_each_remaining_item_once(before, after):
    def begin():
        results = {}
        for name, loader in loaders().items():
            loader.set_epoch(4)
            batches = iter(loader)
            results[name] = [next(batches)], loader.state_dict(), list(batches)
        return results

    def resume(states):
        results = {}
        for name, loader in loaders().items():
            loader.load_state_dict(states[name])
            loader.set_epoch(4)
            results[name] = list(loader if name != "stream" else iter(loader))
            assert loader.state_dict() == {"epoch": 5, "consumed": 0}
        return results

    begun = run_ranks(before, begin)
    resumed = run_ranks(after, resume, {name: state for name, (_, state, _) in begun[0].items()})
    for name in begun[0]:
        seen, states, unbroken = zip(*(result[name] for result in begun), strict=True)
        rest = tuple(result[name] for result in resumed)
        assert all(state == {"epoch": 4, "consumed": len(joined(seen))} for state in states)
        assert joined(seen + rest) == list(range(13)), name
        assert rest == unbroken or before != after, name


def test_steps_and_augmentation_depend_on_neither_ranks_nor_workers():
    def steps(options):
        torch.manual_seed(instep.rank())
        dataset = data.Subset(Augmented(), range(1, 14))
        loader = instep.DataLoader(dataset, global_batch_size=4, shuffle=True, collate_fn=list, **options)
        return [
            [item for batch in window for item in batch] for _ in "12" for window in instep.windows(loader)
        ]

    def global_steps(ranks, **options):
        return [joined([step]) for step in zip(*run_ranks(ranks, steps, options), strict=True)]

    alone = global_steps(1)
    assert alone == global_steps(3) == global_steps(2, num_workers=2, persistent_workers=True)
    draws = [draw for step in alone for item in step for draw in item[1:]]
    assert len(set(draws)) == len(draws) == 2 * 13 * 3


def test_loading_leaves_the_global_generators_alone():
    def draws_after(loader):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        list(iter(loader))
        return torch.rand(()).item(), random.random(), np.random.rand()

    sampled = instep.DataLoader(Augmented(), 4, sampler=data.RandomSampler(range(14)))
    assert draws_after([]) == draws_after(sampled) == draws_after(instep.DataLoader(Stream(9), 4))


def test_the_epoch_advances_only_when_the_loop_ends():
    loader = instep.DataLoader(range(4), 2, shuffle=True, collate_fn=list)
    first = next(iter(loader))
    for step, batch in enumerate(loader, 1):
        assert step > 1 or batch == first
        assert loader.state_dict() == {"epoch": 0, "consumed": 2 * step}
    assert loader.state_dict() == {"epoch": 1, "consumed": 0}

    loader.load_state_dict({"epoch": 0, "consumed": 4})
    assert (list(loader), loader.epoch) == ([], 1)

    loader.load_state_dict({"epoch": 0, "consumed": 2})
    assert next(iter(loader)) != first
    assert next(iter(loader)) == first


def test_the_seed_decides_the_order():
    def order(**options):
        return list(instep.DataLoader(range(20), shuffle=True, **options))

    assert order(seed=1) == order(generator=torch.Generator().manual_seed(1)) != order(seed=2)


def test_options_can_not_be_changed_later():
    with pytest.raises(AttributeError, match="no effect"):
        instep.DataLoader(range(4), 2).batch_size = 4


def test_a_position_that_does_not_fit_is_refused():
    loader = instep.DataLoader(range(4), 2)
    with pytest.raises(ValueError, match="consumed"):
        loader.load_state_dict({"epoch": 1})
    batches = iter(loader)
    loader.load_state_dict({"epoch": 1, "consumed": 9})
    with pytest.raises(instep.InstepError, match="start a new one"):
        next(batches)
    with pytest.raises(instep.InstepError, match="has 4 items"):
        iter(loader)


def test_a_plain_training_loop_ends_whatever_the_length():
    def train():
        model = instep.replicate(torch.nn.Linear(1, 1))
        for length in range(15):
            for dataset in (list(range(length)), Stream(length)):
                try:
                    for batch in instep.DataLoader(dataset, 2):
                        model(batch.float()[:, None]).mean().backward()
                except instep.InstepError as error:
                    assert "instep.windows" in str(error) and length in (1, 2)
                else:
                    assert length not in (1, 2)
        with pytest.warns(UserWarning, match="doesn't split evenly"):
            list(instep.DataLoader(range(8), global_batch_size=4))

    run_ranks(3, train)


@pytest.mark.parametrize("ranks", [1, 3])
def test_gather_gives_results_in_data_set_order(ranks):
    @torch.no_grad()
    def evaluate():
        for length in (0, 2, 13):
            loader = instep.DataLoader(range(length), 2, shuffle=True)
            items = [item for batch in loader for item in batch.tolist()]
            assert loader.gather([str(item) for item in items]) == [str(item) for item in range(length)]
            rows = torch.tensor([[item, -item] for item in items]) if items else []
            assert torch.as_tensor(loader.gather(rows)).tolist() == [[item, -item] for item in range(length)]
        for name, loader in loaders().items():
            items = [item for batch in loader for item in batch]
            gathered = loader.gather(items)
            assert (sorted(gathered) if name == "stream" else gathered) == list(range(13))
        with pytest.raises(instep.InstepError, match=r"on rank 0.*one result per item"):
            loader.gather(items[1:] if instep.is_main() else items)
        return gathered

    assert run_ranks(ranks, evaluate) == [list(instep.DataLoader(Stream(13)))] * ranks


def test_a_distributed_sampler_keeps_its_shards_and_its_epoch():
    class Custom(data.DistributedSampler):
        pass

    def compare():
        for kind in (data.DistributedSampler, Custom):
            ours, stock = kind(range(12), seed=3), kind(range(12), seed=3)
            loader = instep.DataLoader(range(12), 2, sampler=ours)
            for epoch, told in [(0, False), (1, False), (7, True), (7, True), (8, False)]:
                if told:
                    ours.set_epoch(epoch)
                stock.set_epoch(epoch)
                assert torch.cat(list(loader)).tolist() == list(stock)
            assert [len(window) for window in instep.windows(loader, 2)] == [2, 1]
        loader = instep.DataLoader(range(12), 2)
        loader.sampler.set_epoch(5)
        assert loader.epoch == 5

    run_ranks(2, compare)


def test_ranks_with_different_orders_are_told():
    def disagree():
        own_seed = {"shuffle": True, "seed": instep.rank()}
        for options in (own_seed, {"sampler": range(instep.rank(), 8, 2)}):
            loader = instep.DataLoader(range(8), 2, **options)
            if instep.is_main():
                next(iter(loader))
            instep.barrier()
            if not instep.is_main():
                with pytest.raises(Mismatch, match="same seed and sampler"):
                    iter(loader)

    run_ranks(2, disagree)


def test_a_sampler_that_comes_apart_in_a_later_epoch_is_noticed():
    def disagree():
        order = list(range(8))
        loader = instep.DataLoader(range(8), 2, sampler=order)
        list(loader)
        if instep.is_main():
            order.reverse()
            iter(loader)
        instep.barrier()
        if not instep.is_main():
            with pytest.raises(Mismatch, match="same seed and sampler"):
                iter(loader)

    run_ranks(2, disagree)


def test_asking_for_the_length_at_each_step_reads_a_batch_sampler_once():
    class Counted(Buckets):
        reads = 0

        def __iter__(self):
            self.reads += 1
            return super().__iter__()

    sampler = Counted()
    loader = instep.DataLoader(range(13), batch_sampler=sampler)
    assert [len(loader) for _ in loader] == [5] * 5 and sampler.reads == 2


def test_a_restore_on_more_ranks_than_items_remain_names_a_way_on():
    def resume():
        loader = instep.DataLoader(range(5), 1)
        loader.load_state_dict({"epoch": 3, "consumed": 4})
        with pytest.raises(instep.InstepError, match=r"instep\.windows .* loader\.set_epoch\(4\)"):
            next(iter(loader))
        loader.set_epoch(4)
        return sum(map(len, loader))

    assert run_ranks(2, resume) == [3, 2]


def test_a_group_shares_the_data_among_its_members():
    def load():
        group = torch.distributed.new_group([0, 2])
        loader = instep.DataLoader(range(6), 2, group=group)
        if instep.rank() == 1:
            with pytest.raises(instep.InstepError, match="group that it is not in"):
                iter(loader)
            return None
        items = torch.cat(list(loader))
        assert loader.gather(items).tolist() == list(range(6))
        return items.tolist()

    assert run_ranks(3, load) == [[0, 2, 4], None, [1, 3, 5]]


def test_drop_last_endless_samplers_and_batched_reads():
    class Table(list):
        def __getitems__(self, indices):
            return [-index for index in indices]

    assert list(instep.DataLoader(range(5), 2, drop_last=True, collate_fn=list)) == [[0, 1], [2, 3]]
    endless = instep.DataLoader(range(3), 2, sampler=(at % 3 for at in count()), collate_fn=list)
    assert list(islice(endless, 3)) == [[0, 1], [2, 0], [1, 2]]
    assert list(instep.DataLoader(Table("abc"), 2, collate_fn=list)) == [[0, -1], [-2]]


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (range(4), {"batch_size": 0}, "at least 1"),
        (range(4), {"batch_size": 2, "global_batch_size": 4}, "together with"),
        (range(4), {"shuffle": True, "sampler": [0]}, "together with"),
        (range(4), {"in_order": False}, "saved position"),
        (range(4), {"num_workers": -1}, "non-negative"),
        (Stream(4), {"shuffle": True}, "iterable data set"),
        (iter(range(4)), {}, "only once"),
    ],
)
def test_bad_options_are_refused_at_once(dataset, options, message):
    with pytest.raises(ValueError, match=message):
        instep.DataLoader(dataset, **options)
