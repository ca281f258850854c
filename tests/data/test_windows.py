import pytest
from support.ranks import run_ranks

import instep


def test_ranks_that_run_out_get_short_and_empty_windows():
    def stream():
        return list(instep.windows(iter(range([5, 1, 0][instep.rank()])), size=2))

    assert run_ranks(3, stream) == [[[0, 1], [2, 3], [4]], [[0], [], []], [[], [], []]]


def test_a_loader_merges_nothing_and_moves_a_window_at_a_time():
    def walk():
        loader = instep.DataLoader(range(7), 1, collate_fn=list)
        seen = [(window, loader.state_dict()) for window in instep.windows(loader, size=3)]
        assert len(instep.windows(loader, size=3)) == 2
        assert [state for _, state in seen] == [{"epoch": 0, "consumed": 6}, {"epoch": 0, "consumed": 7}]
        assert loader.state_dict() == {"epoch": 1, "consumed": 0}
        return [window for window, _ in seen]

    assert run_ranks(2, walk) == [[[[0], [2], [4]], [[6]]], [[[1], [3], [5]], []]]


def test_fewer_items_than_ranks():
    def walk():
        return list(instep.windows(instep.DataLoader(["a"], 4, collate_fn=list)))

    assert run_ranks(2, walk) == [[[["a"]]], [[]]]


def test_asking_for_the_length_keeps_a_restored_position():
    loader = instep.DataLoader(range(4), 1, collate_fn=list)
    loader.load_state_dict({"epoch": 0, "consumed": 3})
    assert len(instep.windows(loader)) == 4
    assert list(instep.windows(loader)) == [[[3]]]


def test_a_size_below_one_is_refused():
    with pytest.raises(ValueError, match="size must be"):
        instep.windows([], size=0)


def test_one_windows_object_serves_every_epoch():
    loader = instep.DataLoader(range(3), 1, collate_fn=list)
    windows = instep.windows(loader, size=2)
    assert next(windows) == [[0], [1]] and list(windows) == [[[2]]]
    assert list(windows) == [[[0], [1]], [[2]]] and loader.epoch == 2
    one_pass = iter(windows)
    assert len(list(one_pass)) == 2 and not list(one_pass)
