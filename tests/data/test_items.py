"""Items get the numbers that they would get if every generator were seeded for each, by its public calls."""

import copy
import math
import random
import subprocess
import sys
from collections import Counter
from random import getstate, setstate
from random import random as bound_random

import numpy as np
import pytest
import torch
from numpy.random import get_state, rand, set_state
from support.ranks import run_ranks

import instep
from instep.data import items
from instep.runtime import global_generators
from instep.runtime.generators import seeds_along, seeds_for


def undone(get, put, draw):
    state = get()
    drawn = draw()
    put(state)
    return drawn


def forked():
    with torch.random.fork_rng(devices=[]):
        return torch.rand(()).item()


def nested():
    inner = instep.DataLoader(Drawing(2, {(0, 1): ["python"]}), 2, collate_fn=list)
    return list(inner), bound_random()


look, RENAMED = get_state, [torch.default_generator.initial_seed]
DRAWS = {
    "torch": lambda: torch.rand(()).item(),
    "torch normal": lambda: torch.randn((), dtype=torch.float64).item(),
    "torch, all words": lambda: torch.rand(624)[-1].item(),
    "torch, named": lambda: torch.rand((), generator=torch.random.default_generator).item(),
    "torch seed": torch.initial_seed,
    "torch reseeded": lambda: torch.default_generator.manual_seed(0) and None,
    "torch undone": forked,
    "python": bound_random,
    "python normal": lambda: random.gauss(),
    "python, all words": lambda: random.getrandbits(32 * 624) % 2**64,
    "python reseeded": lambda: random.seed(0),
    "python undone": lambda: undone(getstate, setstate, bound_random),
    "python copied": lambda: copy.deepcopy(getstate.__self__).random(),
    "numpy": rand,
    "numpy normal": lambda: np.random.randn(),
    "numpy, all words": lambda: rand(312)[-1],
    "numpy reseeded": lambda: (np.random.seed(0), rand()),
    "numpy undone": lambda: undone(get_state, set_state, rand),
    "numpy bits": lambda: np.random.Generator(np.random.get_bit_generator()).random(),
    "torch cloned": lambda: torch.rand((), generator=torch.default_generator.clone_state()).item(),
    "torch seed, renamed": lambda: RENAMED[0](),
    "numpy state, renamed": lambda: int(look()[1][5]),
    "nested": nested,
}
PEEKS = {"torch seed", "torch undone", "python undone", "python copied", "numpy undone"}
PEEKS |= {"torch cloned", "torch seed, renamed", "numpy state, renamed"}
"""These leave the generator as it was, so they show only while the data set is on trial."""


class Drawing:
    """``plan`` names the draws for an epoch and an index."""

    def __init__(self, length, plan):
        self.length, self.plan, self.epoch, self.reads = length, plan, 0, Counter()

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads[self.epoch, index] += 1
        return index, [DRAWS[name]() for name in self.plan.get((self.epoch, index), ())]

    def repeats(self):
        return self.reads.total() - len(self.reads)


def seed_plainly(*key):
    for seed, number in zip(
        (torch.default_generator.manual_seed, random.seed, np.random.seed), seeds_for(*key), strict=True
    ):
        seed(number)


def reference(dataset, seed=0, epoch=0, shuffle=False):
    dataset, found = Drawing(dataset.length, dataset.plan), []
    dataset.epoch = epoch
    order = instep.DataLoader(range(len(dataset)), shuffle=shuffle, seed=seed)
    order.set_epoch(epoch)
    for position, index in enumerate(order):
        if (epoch, index) in dataset.plan:
            seed_plainly("item", (seed, epoch), position)
        found.append(dataset[index])
    return found


def read(loader):
    loader.dataset.epoch = loader.epoch
    return [item for batch in loader for item in batch]


def next_draws():
    return [
        DRAWS[name]()
        for name in ("torch normal", "python normal", "numpy normal", "torch", "python", "numpy")
    ]


@pytest.fixture(autouse=True)
def no_item_is_slow(monkeypatch):
    monkeypatch.setattr(items, "_SLOW_S", math.inf)


@pytest.mark.parametrize("seed", range(25))
def test_random_data_sets_draw_as_the_reference_does(seed):
    dice, plan = random.Random(seed), {}
    for name in dice.sample(sorted(DRAWS), dice.randrange(5)):
        chance, first_epoch = dice.choice([0.001, 0.003, 0.05, 1]), dice.randrange(3)
        chance = 1 if name in PEEKS else chance
        for at in ((epoch, index) for epoch in range(first_epoch, 3) for index in range(600)):
            if dice.random() < (min(chance, 0.05) if name == "nested" else chance):
                plan.setdefault(at, []).append(name)
    expected = [reference(Drawing(600, plan), seed, epoch, shuffle=True) for epoch in range(3)]

    def loader():
        size = dice.choice([1, 7, 64, 1000])
        return instep.DataLoader(Drawing(600, plan), size, shuffle=True, seed=seed, collate_fn=list)

    seed_plainly("training")
    undisturbed = [next_draws() for _ in range(4)]
    seed_plainly("training")
    unbroken = loader()
    for epoch in range(3):
        assert next_draws() == undisturbed[epoch]
        assert read(unbroken) == expected[epoch]
    assert next_draws() == undisturbed[3] and max(unbroken.dataset.reads.values()) <= 4

    resumed, epoch, consumed = loader(), dice.randrange(3), dice.randrange(600)
    resumed.load_state_dict({"epoch": epoch, "consumed": consumed})
    assert read(resumed) == expected[epoch][consumed:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("always", [[], ["torch"], ["python", "numpy"]], ids=str)
@pytest.mark.parametrize("name", sorted(DRAWS.keys() - PEEKS))
def test_a_late_first_use_of_a_generator_repeats_one_batch(name, always):
    plan = {(0, index): [*always, name] if index in (300, 301, 330) else always for index in range(340)}
    dataset = Drawing(340, plan)
    assert read(instep.DataLoader(dataset, 32, collate_fn=list)) == reference(dataset)
    assert dataset.repeats() in (0, 32) and dataset.reads[0, 330] == 1


@pytest.mark.parametrize("name", sorted(PEEKS))
def test_one_look_at_a_generator_during_the_trial_has_all_seeded(name):
    dataset = Drawing(400, {(0, 255): [name], (0, 399): sorted(PEEKS)})
    assert read(instep.DataLoader(dataset, 32, collate_fn=list)) == reference(dataset)
    assert dataset.repeats() == 0


def test_a_data_set_that_draws_nothing_is_not_seeded_after_its_trial(monkeypatch):
    seeds = []
    for generator in global_generators.present():
        monkeypatch.setattr(generator, "seed", seeds.append)
    assert len(list(instep.DataLoader(Drawing(1000, {}), 50))) == 20
    assert len(seeds) == 3 * 256


def test_a_normal_number_that_numpy_drew_ahead_outlives_loading():
    np.random.seed(0)
    np.random.randn()
    state, ahead = get_state(), np.random.randn()
    batches = iter(instep.DataLoader(Drawing(400, {(0, 399): ["numpy normal"]}), 300, collate_fn=list))
    next(batches)
    set_state(state)
    assert next(batches)[-1] != (399, [ahead])
    assert np.random.randn() == ahead


def test_a_loop_that_is_left_open_ends_quietly_with_the_process():
    script = "import instep; loop = iter(instep.DataLoader(range(99), 2, num_workers=1)); next(loop)"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=100)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_keys_may_be_numbers_of_any_size():
    table = {2**70: 1, 2**71: 2}
    assert list(instep.DataLoader(table, 2, sampler=list(table), collate_fn=list)) == [[1, 2]]


def test_a_scripts_profiler_keeps_its_place():
    dataset, names = Drawing(300, {(0, 299): ["torch seed"]}), Counter()
    sys.setprofile(lambda frame, event, _: names.update([(event, frame.f_code.co_name)]))
    try:
        found = read(instep.DataLoader(dataset, 32, collate_fn=list))
    finally:
        sys.setprofile(None)
    assert found == reference(dataset) and names["call", "__getitem__"] >= 300


def test_torchs_profiler_sees_the_loading():
    with torch.autograd.profiler.profile() as profile:
        list(instep.DataLoader(range(6), 2))
    assert sum(event.name.startswith("enumerate(DataLoader)") for event in profile.function_events) == 3


@pytest.mark.parametrize("key", [(0, 0), (-3, 10, 2)])
def test_seeds_along_are_those_of_each_position(key):
    positions = [0, 7, 10, 10**12]
    expected = [seeds_for("item", key, position) for position in positions]
    assert list(seeds_along("item", key, positions=positions)) == expected


@pytest.mark.parametrize("first_epoch", [0, 1, 2])
def test_no_item_is_read_twice_if_all_or_none_of_an_epoch_draw(first_epoch):
    plan = {(epoch, index): ["torch", "numpy"] for epoch in range(first_epoch, 2) for index in range(300)}
    loader = instep.DataLoader(Drawing(300, plan), 32, collate_fn=list)
    read(loader), read(loader)
    assert loader.dataset.repeats() == 0


def test_a_slow_item_is_never_read_twice(monkeypatch):
    monkeypatch.setattr(items, "_SLOW_S", 0)
    dataset = Drawing(400, {(0, 399): ["python"]})
    assert read(instep.DataLoader(dataset, 32, collate_fn=list)) == reference(dataset)
    assert dataset.repeats() == 0


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(2, {}), (1, {"num_workers": 2}), (2, {"num_workers": 1, "persistent_workers": True})],
)
def test_rare_draws_depend_on_neither_ranks_nor_workers(ranks, options):
    names = ["torch normal", "python normal", "numpy normal", "torch"] * 5  # a bound method would be copied
    plan = {
        (epoch, index): [name]
        for epoch in (0, 1)
        for index, name in zip(range(700, 800, 5), names, strict=True)
    }

    def load():
        dataset = Drawing(800, plan)
        loader = instep.DataLoader(dataset, 16, collate_fn=list, check_data=False, **options)
        return [loader.gather(read(loader)) for _ in range(2)]

    assert run_ranks(ranks, load)[0] == [reference(Drawing(800, plan), epoch=epoch) for epoch in range(2)]


def test_workers_pass_on_what_they_learn():
    class Counting(Drawing):
        def __getitem__(self, index):
            super().__getitem__(index)
            return self.repeats()

    def load():
        loader = instep.DataLoader(
            Counting(400, {(0, 399): ["numpy normal"]}), 50, num_workers=1, collate_fn=list
        )
        items._SLOW_S = math.inf
        return [max(map(max, loader)) for _ in range(2)]

    assert run_ranks(1, load) == [[50, 0]]


def test_an_error_counts_only_with_the_right_numbers(monkeypatch):
    [right] = reference(Drawing(301, {(0, 300): ["python"]}))[300][1]
    monkeypatch.setitem(DRAWS, "picky", lambda: {right: "right"}[bound_random()])
    monkeypatch.setitem(DRAWS, "broken", lambda: 1 / 0)
    dataset = Drawing(400, {(0, 300): ["picky"], (0, 350): ["broken"]})
    batches = iter(instep.DataLoader(dataset, 301, collate_fn=list))
    assert next(batches)[300] == (300, ["right"])
    before = getstate()
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert dataset.reads[0, 350] == 1 and getstate() == before


def test_collate_fn_and_batched_reads_are_seeded_once_a_batch():
    class Table(list):
        def __getitems__(self, indices):
            return next_draws()

    [found] = instep.DataLoader(Table("ab"), 2, collate_fn=lambda drawn: (drawn, next_draws()))
    for name, drawn in zip(("item", "collate"), found, strict=True):
        seed_plainly(name, (0, 0), 0)
        assert drawn == next_draws()


def test_another_bit_generator_for_numpy_is_seeded_too():
    dataset, usual = Drawing(301, {(0, 300): ["numpy"]}), np.random.get_bit_generator()
    loader = instep.DataLoader(dataset, 32, collate_fn=list)
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        assert read(loader) == reference(dataset)
    finally:
        np.random.set_bit_generator(usual)
