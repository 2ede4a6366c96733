import numpy as np
import pytest

import framework as fw
from framework.io import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    TensorDataset,
    random_split,
)


class Records(Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return {
            "image": np.full((2, 2), index, "float64"),
            "pair": (index, index / 2),
            "name": str(index),
        }


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(5))


def numbers():
    return TensorDataset([np.arange(20), fw.arange(20) * 2.0])


def order(loader):
    return [index for batch, _ in loader for index in batch.tolist()]


def test_fields_are_stacked_in_their_structure():
    first, _, last = DataLoader(Records(), batch_size=2)
    assert first["image"].shape == [2, 2, 2] and first["image"].dtype == fw.float64
    assert [field.tolist() for field in first["pair"]] == [[0, 1], [0, 0.5]]
    assert last["name"] == ["4"]


@pytest.mark.parametrize(
    ("drop_last", "expected"), [(False, [[0, 1], [2, 3], [4]]), (True, [[0, 1], [2, 3]])]
)
def test_the_last_batch(drop_last, expected):
    assert [
        batch.tolist() for batch in DataLoader(Stream(), batch_size=2, drop_last=drop_last)
    ] == expected
    sampler = BatchSampler(Records(), batch_size=2, drop_last=drop_last)
    assert list(sampler) == expected and len(sampler) == len(expected)


def test_shuffling_follows_the_global_seed_and_keeps_rows_together():
    loader = DataLoader(numbers(), batch_size=3, shuffle=True)
    fw.seed(1)
    first, second = order(loader), order(loader)
    fw.seed(1)
    assert order(loader) == first != second and sorted(first) == list(range(20))
    assert all((x * 2).tolist() == y.tolist() for x, y in loader)


def test_a_seed_of_its_own_resumes_and_leaves_the_global_stream_alone():
    state = fw.get_rng_state()
    loader, resumed = (DataLoader(numbers(), batch_size=3, shuffle=True, seed=7) for _ in range(2))
    resumed.batch_sampler.epoch = 1
    assert order(loader) != order(loader) == order(resumed)
    assert fw.get_rng_state() == state


def test_batches_feed_a_program_in_static_mode():
    program, dataset = fw.static.Program(), numbers()
    with fw.static.program_guard(program):
        total = fw.static.data("x", [None]).sum()
        loader = DataLoader(random_split(dataset, [1.0])[0], batch_size=8, shuffle=True)
        assert (
            sum(fw.static.Executor().run(program, {"x": x}, [total])[0] for _, x in loader) == 380
        )


def test_random_split_partitions():
    parts = random_split(numbers(), [0.75, 0.25], seed=0)
    assert [len(part) for part in parts] == [15, 5]
    assert sorted(order(DataLoader(parts[0])) + order(DataLoader(parts[1]))) == list(range(20))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TensorDataset([np.ones(2), np.ones(3)]), "one number of rows"),
        (lambda: DataLoader(numbers(), batch_size=0), "batch_size"),
        (lambda: DataLoader(Stream(), shuffle=True), "no indices"),
        (lambda: next(iter(DataLoader([np.ones(2), np.ones(3)], batch_size=2))), "collate_fn"),
        (lambda: random_split(numbers(), [3, 4]), "sum to 20"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_batch_size_may_be_a_narrow_numpy_integer():
    loader = DataLoader(TensorDataset([fw.arange(500)]), batch_size=np.uint8(200))
    assert len(loader) == 3
    assert [len(batch) for (batch,) in loader] == [200, 200, 100]
