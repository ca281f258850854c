import random
from itertools import count, islice

from instep.data.steps import Cut, count_steps, cut_batches, cut_items


def deal(cutter, order, start, size, ranks, drop_last, merge):
    """A row for each step, holding each rank's share."""
    cuts = [Cut(size, rank, ranks, drop_last, merge) for rank in range(ranks)]
    return list(zip(*(cutter(order, start, cut) for cut in cuts), strict=True))


def assert_tiles(steps, order, start):
    for shares in steps:
        assert {(share.start, share.end) for share in shares} == {(start, shares[0].end)}
        assert sorted(at for share in shares for at in share.positions) == list(range(start, shares[0].end))
        assert all([order[at] for at in share.positions] == list(share.items) for share in shares)
        start = shares[0].end
    return start


def test_items_are_dealt_once_and_evenly():
    rng = random.Random(0)
    for _ in range(2000):
        length, ranks = rng.randrange(40), rng.randint(1, 5)
        size, drop_last, merge = rng.randint(ranks, 12), rng.random() < 0.3, rng.random() < 0.6
        start = rng.choice([0, rng.randint(0, length)])
        order = rng.sample(range(100), length)
        steps = deal(cut_items, order, start, size, ranks, drop_last, merge)

        assert assert_tiles(steps, order, start) == length - ((length - start) % size if drop_last else 0)
        assert len(steps) == count_steps(length - start, Cut(size, 0, ranks, drop_last, merge))
        for shares in steps:
            counts = [len(share.items) for share in shares]
            assert max(counts) - min(counts) <= 1
            assert sum(counts) == size or shares is steps[-1]
            assert sum(counts) < size + (ranks if merge else 1)
            assert min(counts) or not merge or length - start < ranks


def test_ready_batches_are_dealt_whole_but_for_the_tail():
    rng = random.Random(1)
    for _ in range(2000):
        ranks, merge, numbers = rng.randint(1, 4), rng.random() < 0.6, count()
        batches = [list(islice(numbers, rng.randint(1, 4))) for _ in range(rng.randrange(10))]
        order = [item for batch in batches for item in batch]
        start = rng.choice([0, rng.randint(0, len(order))])
        steps = deal(cut_batches, batches, start, 0, ranks, False, merge)

        assert assert_tiles(steps, order, start) == len(order)
        assert all(share.items in batches for shares in steps[1:-1] for share in shares)
        if merge and len(order) - start >= ranks:
            assert all(share.items for shares in steps for share in shares)


def test_a_short_tail_of_batches_is_split_within_its_batches():
    (last,) = deal(cut_batches, [[0, 1, 2, 3], [4]], 0, 0, 3, False, True)
    assert [share.items for share in last] == [[0, 1], [2, 3], [4]]


def test_an_endless_order_is_read_only_a_little_ahead():
    order = count()
    assert next(cut_items(order, 0, Cut(4, 1, 2, False, True))).items == [1, 3]
    assert next(order) == 6
