import random

import numpy as np
import pytest

import framework as fw
from framework import io

TEN = list(range(10))


def test_plain_samplers():
    assert list(io.SequenceSampler(TEN)) == TEN
    sampler = io.RandomSampler(TEN)
    fw.seed(0)
    first, second = list(sampler), list(sampler)
    fw.seed(0)
    assert list(sampler) == first != second and sorted(first) == TEN
    assert len(set(io.RandomSampler(TEN, num_samples=7))) == 7
    repeated = list(io.RandomSampler(TEN, replacement=True, num_samples=500))
    assert len(repeated) == 500 and set(repeated) == set(TEN)
    given = io.RandomSampler(TEN, num_samples=3, generator=iter([5, 1, 5, 2]))
    assert [list(given), list(given)] == [[5, 1, 5], [2]]
    subset = list(io.SubsetRandomSampler(range(20, 40)))
    assert subset != sorted(subset) == list(range(20, 40))


def test_weights_are_proportions():
    fw.seed(0)
    sampler = io.WeightedRandomSampler(fw.to_tensor([1.0, 0.0, 3.0]), 4000)
    counts = np.bincount(list(sampler))
    assert len(sampler) == 4000 and counts[1] == 0 and abs(counts[2] - 3000) < 110  # Four sigma.
    assert sorted(io.WeightedRandomSampler([1, 0, 1e-9], 2, replacement=False)) == [0, 2]
    rows = io.WeightedRandomSampler([[0, 1, 0], [0, 0, 5]], 2)
    assert list(rows) == [1, 1, 2, 2] and len(rows) == 4


def test_in_paddles_place_samplers_follow_numpy(monkeypatch):
    monkeypatch.setattr(io.samplers, "stands_in_for_paddle", lambda: True)
    monkeypatch.setattr(np, "random", np.random.RandomState(3))
    # Recorded from Paddle 3.3.1 after np.random.seed(3).
    assert list(io.BatchSampler(TEN, shuffle=True, batch_size=5)) == [
        [5, 4, 1, 2, 9],
        [6, 7, 0, 3, 8],
    ]


@pytest.mark.parametrize(
    ("size", "options", "expected"),
    [  # Recorded from Paddle 3.3.1.
        (7, {}, [[[0, 1], [6]], [[2, 3], [0]], [[4, 5], [1]]]),
        (7, {"drop_last": True}, [[[0, 1]], [[2, 3]], [[4, 5]]]),
        (1, {}, [[[0]], [[0]], [[0]]]),
        (7, {"shuffle": True}, [[[0, 2], [3]], [[1, 4], [0]], [[1, 6], [5]]]),
    ],
)
def test_ranks_share_each_step(size, options, expected):
    samplers = [io.DistributedBatchSampler(range(size), 2, 3, k, **options) for k in range(3)]
    assert [list(sampler) for sampler in samplers] == expected
    assert len(samplers[0]) == len(expected[0])


def test_the_rank_defaults_to_the_jobs_and_the_epoch_decides_the_order(monkeypatch):
    assert list(io.DistributedBatchSampler(TEN, 10)) == [TEN]
    monkeypatch.setattr(fw.parallel, "get_rank", lambda: 1)
    monkeypatch.setattr(fw.parallel, "get_world_size", lambda: 2)
    assert list(io.DistributedBatchSampler(TEN, 5)) == [TEN[5:]]
    sampler = io.DistributedBatchSampler(TEN, 5, shuffle=True)
    first, second = list(sampler), list(sampler)
    sampler.set_epoch(1)
    assert first != second == list(sampler)


class Span(io.IterableDataset):
    def __init__(self, start, end):
        self.start, self.end = start, end

    def __iter__(self):
        yield from range(self.start, self.end)


def test_datasets_combine():
    joined = io.ConcatDataset([[0, 1], [], [2, 3, 4]])
    assert list(joined) == [0, 1, 2, 3, 4] and joined[-4] == 1 and len(joined) == 5
    assert list(io.ComposeDataset([[(1, 2), (3, 4)], ["a", "b"]])) == [(1, 2, "a"), (3, 4, "b")]
    assert list(io.ChainDataset([Span(0, 2), Span(5, 7)])) == [0, 1, 5, 6]
    assert [len(part) for part in io.random_split(TEN, [0.25, 0.25, 0.5])] == [3, 2, 5]


def test_workers_shard_their_own_copies_of_a_stream():
    def shard(worker_id):
        info = io.get_worker_info()
        assert (info.id, info.num_workers) == (worker_id, 2)
        info.dataset.start, info.dataset.end = [(0, 5), (5, 7)][worker_id]

    stream = Span(0, 7)
    loader = io.DataLoader(stream, batch_size=2, num_workers=2, worker_init_fn=shard)
    assert [batch.tolist() for batch in loader] == [[0, 1], [5, 6], [2, 3], [4]]
    assert (stream.start, stream.end) == (0, 7) and io.get_worker_info() is None
    assert len(list(io.DataLoader(stream, num_workers=2))) == 7


class Noise(io.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return np.array([np.random.rand(), random.random()])


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_have_random_streams_of_their_own(persistent):
    def seed(worker_id):
        np.random.seed(worker_id)
        random.seed(worker_id)

    streams = [(np.random.RandomState(k), random.Random(k)) for k in range(2)]
    expected = [[numpy.rand(), python.random()] for numpy, python in streams * 4]
    loader = io.DataLoader(
        Noise(), batch_size=None, num_workers=2, worker_init_fn=seed, persistent_workers=persistent
    )
    seed(9)
    drawn = [batch.tolist() for _ in range(2) for batch in loader]
    assert drawn == (expected if persistent else expected[:4] * 2) and len(loader) == 4
    assert np.random.rand() == np.random.RandomState(9).rand()
    assert random.random() == random.Random(9).random()


def test_a_batch_of_indices_can_be_read_at_once():
    sampler = io.BatchSampler(sampler=io.BatchSampler(TEN, batch_size=6), batch_size=1)
    loader = io.DataLoader(np.arange(10) * 2, None, "cpu", True, sampler, collate_fn=lambda b: b[0])
    assert [batch.tolist() for batch in loader] == [[0, 2, 4, 6, 8, 10], [12, 14, 16, 18]]


def test_a_feed_list_names_the_fields():
    program = fw.static.Program()
    with fw.static.program_guard(program):
        x, y = fw.static.data("x", [None]), fw.static.data("y", [None])
        total = (x - y).sum()
    for examples in ([(5.0, 1.0), (7.0, 2.0)], [{"y": 1.0, "x": 5.0}, {"y": 2.0, "x": 7.0}]):
        (feed,) = io.DataLoader(examples, [x, y], return_list=False, batch_size=2)
        assert fw.static.Executor().run(program, feed, [total]) == [9]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: io.RandomSampler(TEN, num_samples=11), "without replacement"),
        (lambda: io.RandomSampler(TEN, num_samples=0), "num_samples"),
        (lambda: io.WeightedRandomSampler([1, np.nan], 1), "finite"),
        (lambda: io.WeightedRandomSampler([1, 0], 2, False), "at least 2"),
        (lambda: io.SubsetRandomSampler([]), "at least one"),
        (lambda: io.DistributedBatchSampler(TEN, 1, 2, 2), "from 0 to 1"),
        (lambda: io.ComposeDataset([TEN, [1]]), "one length"),
        (lambda: io.ConcatDataset([Span(0, 1)]), "no IterableDatasets"),
        (lambda: io.ChainDataset([]), "at least one"),
        (lambda: io.DataLoader(TEN, return_list=False), "feed_list"),
        (lambda: io.DataLoader(TEN, batch_size=None, shuffle=True), "need a batch_size"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_in_paddles_place_each_worker_reads_the_whole_stream(monkeypatch):
    monkeypatch.setattr(io.loader, "stands_in_for_paddle", lambda: True)
    assert [x.item() for x in io.DataLoader(Span(0, 2), num_workers=2)] == [0, 0, 1, 1]
