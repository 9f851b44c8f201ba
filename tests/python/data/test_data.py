"""`Accelerator.dataloader`: a plain loader's batches, from any position."""

import itertools
import os
import random
import time

import numpy as np
import pytest
import torch
from runs import Augmented, samples, seed_everything
from support import accelerate, assert_identical, classify, labelled, small_mlp
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

CORES = len(os.sched_getaffinity(0))


def wrap(loader, **options):
    return accelerate(torch.nn.Linear(1, 1), loader=loader, **options)


def seeded():
    return torch.Generator().manual_seed(5)


def as_dict(rows):
    return {"rows": torch.stack([row[0] for row in rows]), "count": len(rows)}


class Plain(Dataset):
    def __len__(self):
        return 37

    def __getitem__(self, index):
        return torch.tensor([index]), index


class Shuffling(IterableDataset):
    def __init__(self):
        self.own = random.Random(1)

    def __iter__(self):
        info = get_worker_info()
        mine = list(range(37))[info.id :: info.num_workers] if info else list(range(37))
        while mine:
            yield mine.pop(self.own.randrange(len(mine))) + torch.rand(2) + np.random.rand()


class Counting(IterableDataset):
    """Resumes by itself. Like Hugging Face's, a state from its end gives an empty pass."""

    def __init__(self):
        self.position, self.resumed, self.read = 0, 0, []

    def __iter__(self):
        self.position, self.resumed = self.resumed, 0
        while self.position < 37:
            self.position += 1
            self.read.append(self.position)
            yield self.position + torch.rand(1)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.resumed = state["position"]


class Rotating:
    """A sampler with a state of its own and no length."""

    def __init__(self):
        self.turns = 0

    def __iter__(self):
        self.turns += 1
        for index in range(300):
            yield (index + self.turns + random.randrange(3)) % 37

    def state_dict(self):
        return {"turns": self.turns}

    def load_state_dict(self, state):
        self.turns = state["turns"]


AS_PLAIN = {
    "tensors": lambda: DataLoader(samples(), 8),
    "shuffled": lambda: DataLoader(samples(), 8, shuffle=True),
    "generator": lambda: DataLoader(samples(), 8, shuffle=True, generator=seeded(), drop_last=True),
    "subsets": lambda: DataLoader(
        Subset(Subset(samples(), range(3, 37)), [*range(-30, 0)]), 8, True
    ),
    "strided": lambda: DataLoader(TensorDataset(torch.arange(74.0).view(2, 37).T), 8, True),
    "weighted": lambda: DataLoader(samples(), 8, sampler=WeightedRandomSampler(range(1, 38), 30)),
    "replacement": lambda: DataLoader(
        samples(), 8, sampler=RandomSampler(range(37), True, generator=seeded())
    ),
    "collate": lambda: DataLoader(samples(), 8, shuffle=True, collate_fn=as_dict),
    "data set": lambda: DataLoader(Plain(), 8, shuffle=True, generator=seeded()),
    "workers": lambda: DataLoader(Plain(), 8, shuffle=True, num_workers=1),
    "batch sampler": lambda: DataLoader(
        Plain(), batch_sampler=BatchSampler(RandomSampler(range(37)), 8, False)
    ),
    "unbatched": lambda: DataLoader(Subset(Plain(), range(5)), batch_size=None),
    "list": lambda: [torch.tensor(index) for index in range(5)],
}
RANDOM = {
    "augmented": lambda: DataLoader(Augmented(), 8, shuffle=True),
    "augmented in workers": lambda: DataLoader(
        Augmented(), 8, shuffle=True, num_workers=min(2, CORES)
    ),
    "by epoch": lambda: DataLoader(Plain(), 4, sampler=DistributedSampler(Plain(), 2, 0)),
    "stateful sampler": lambda: DataLoader(Plain(), 3, sampler=Rotating()),
    "stream": lambda: DataLoader(Shuffling(), 8),
    "stream in workers": lambda: DataLoader(
        Shuffling(), 8, num_workers=min(2, CORES), persistent_workers=True
    ),
    "stateful stream": lambda: DataLoader(Counting(), 8),
    "bare stream": Shuffling,
}


@pytest.mark.parametrize("turbo", [True, False])
@pytest.mark.parametrize("kind", AS_PLAIN)
def test_batches_and_draws_are_a_plain_loops(kind, turbo):
    loader = wrap(AS_PLAIN[kind](), turbo_dataloader=turbo).dataloader
    results = []
    for each in (AS_PLAIN[kind](), loader):
        seed_everything()
        results.append([*each, torch.rand(1), *each, torch.rand(1)])
    assert_identical(*results)
    assert len(loader) == len(AS_PLAIN[kind]())


def read(accelerator, count):
    """Batches across passes, with draws between them as training makes."""
    batches = []
    while len(batches) < count:
        for batch in accelerator.dataloader:
            batches.append([batch, torch.rand(1), random.random(), np.random.rand()])
            if len(batches) == count:
                break
    return batches


@pytest.mark.parametrize("kind", AS_PLAIN | RANDOM)
def test_a_loader_resumes_from_anywhere(kind, tmp_path):
    make = (AS_PLAIN | RANDOM)[kind]
    seed_everything()
    size = len(list(wrap(make()).dataloader))
    seed_everything()
    whole = read(wrap(make()), 3 * size)
    for stop in (1, size, 2 * size - 2, "end of pass"):
        seed_everything()
        first = wrap(make())
        if stop == "end of pass":
            before = [
                [b, torch.rand(1), random.random(), np.random.rand()] for b in first.dataloader
            ]
        else:
            before = read(first, stop)
        first.save(tmp_path)
        seed_everything(99)
        second = wrap(make())
        second.load(tmp_path)
        assert_identical(before + read(second, 3 * size - len(before)), whole)


def test_batches_do_not_depend_on_the_number_of_workers_and_no_two_streams_repeat():
    results = []
    for workers in (0, 1, 2):
        seed_everything()
        loader = wrap(DataLoader(Augmented(), 8), num_workers=workers).dataloader
        results.append([*loader, *loader])
    assert_identical(results[0], results[1])
    assert_identical(results[0], results[2])
    noise = torch.cat([batch[0] for batch in results[0]]) - samples().tensors[0].repeat(2, 1)
    assert len(noise[:, 0].unique()) == 74


def test_no_consumed_sample_is_fetched_again(tmp_path):
    class Recording(Dataset):
        def __len__(self):
            return 100_010

        def __getitem__(self, index):
            fetched.append(index)
            return index

    fetched = []
    first = wrap(DataLoader(Recording(), 1), num_workers=0)
    next(iter(first.dataloader))
    state = first.state_dict()
    state["data"]["batch"] = 100_000
    second = wrap(DataLoader(Recording(), 1), num_workers=0)
    second.load_state_dict(state)
    fetched.clear()
    assert torch.cat(list(second.dataloader)).tolist() == [*range(100_000, 100_010)]
    assert fetched == [100_000, *range(100_000, 100_010)]  # The first is made twice, as a trial.


def test_a_stream_with_a_state_is_read_again_only_for_a_few_batches(tmp_path):
    first = wrap(DataLoader(Counting(), 1))
    read(first, 27)
    first.save(tmp_path)
    second = wrap(DataLoader(stream := Counting(), 1))
    second.load(tmp_path)
    list(second.dataloader)
    assert stream.read == [*range(17, 38)]
    assert "its state_dict" in second.report().features["loader"]


class Telling(Dataset):
    def __init__(self):
        self.epoch, self.mark, self.size = -1, 0, 1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([os.getpid(), self.epoch, self.mark, self.size])


def mark(_):
    get_worker_info().dataset.mark = 7


def test_workers_persist_yet_see_the_epoch_and_changes_to_the_data_set():
    own = DataLoader(data := Telling(), 4, num_workers=1, worker_init_fn=mark)
    loader = wrap(own, num_workers="auto").dataloader
    first, second = (next(iter([*loader]))[0].tolist() for _ in range(2))
    assert first[0] == second[0] != os.getpid()
    assert (first[1:], second[1:]) == ([0, 7, 1], [1, 7, 1])
    data.size = 2
    assert next(iter(loader))[0].tolist()[1:] == [2, 7, 2]


def test_workers_see_changes_to_a_collate_function():
    class Scaling:
        def __call__(self, rows):
            return self.epoch

    collate = Scaling()
    loader = wrap(DataLoader(Plain(), 37, collate_fn=collate), num_workers=1).dataloader
    for collate.epoch in range(2):
        assert list(loader) == [collate.epoch]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_are_held_to_the_cores_and_added_only_where_that_is_safe(set_threads, tmp_path):
    def method(loader, num_workers="auto"):
        return wrap(loader, num_workers=num_workers).report().features["loader"]

    assert f"{CORES} persistent workers" in method(DataLoader(Plain()), num_workers=10_000)
    set_threads(CORES)
    assert "no workers" in method(DataLoader(Plain()))
    set_threads(1)
    assert ("no workers" in method(DataLoader(Plain()))) == (CORES == 1)
    assert "no workers" in method(DataLoader(Plain()), num_workers=-1)
    assert "99 workers, new for" in method(DataLoader(Plain(), num_workers=99), num_workers=-1)
    assert "gathered whole" in method(DataLoader(samples(), 4, num_workers=1))
    assert len(list(wrap(DataLoader(Shuffling(), 1), num_workers=2).dataloader)) == 37
    with (tmp_path / "data").open("w") as handle:
        (data := Plain()).handle = handle
        assert "no workers" in method(DataLoader(data))


def test_the_report_says_when_workers_would_pay():
    class Slow(Plain):
        def __getitem__(self, index):
            time.sleep(0.005)
            return index

    accelerator = wrap(DataLoader(Slow(), 4))
    assert "waiting" not in accelerator.report().features["loader"]
    list(accelerator.dataloader)
    said = accelerator.report().features["loader"]
    assert "waiting for it takes" in said
    assert ("so try num_workers=" in said) == (CORES > 1)


def test_the_last_batch_closes_a_short_window():
    accelerator = accelerate(small_mlp(), loader=labelled(10), grad_accum_steps=4)
    updates = []
    for batch in accelerator.dataloader:
        accelerator.step(batch, classify)
        updates.append(accelerator.updates)
    assert updates == [0, 0, 0, 1, 1, 1, 1, 2, 2, 3]
    assert (accelerator.dataloader.epoch, accelerator.dataloader.batch) == (1, 0)


def test_a_peek_does_not_shorten_the_pass_and_a_batch_is_a_copy():
    loader = wrap(DataLoader(samples(), 8)).dataloader
    next(iter(loader))[0].zero_()
    assert_identical(torch.cat([batch[0] for batch in loader]), samples().tensors[0])


def test_tensors_and_subsets_may_change_between_passes():
    subset = Subset(data := samples(), [0, 1])
    loader = wrap(DataLoader(subset, 8)).dataloader
    assert len(next(iter(loader))[0]) == 2
    subset.indices.append(5)
    data.tensors = (torch.arange(37),)
    assert next(iter(loader))[0].tolist() == [0, 1, 5]


def test_an_endless_sampler_is_read_as_needed():
    loader = wrap(DataLoader(Plain(), 2, sampler=itertools.count())).dataloader
    assert next(itertools.islice(loader, 200, None))[1].tolist() == [400, 401]


def test_other_data_starts_its_epoch_again_and_says_so(tmp_path):
    first = wrap(DataLoader(samples(), 8))
    read(first, 2)
    first.save(tmp_path)
    second = wrap(DataLoader(samples(), 4))
    second.load(tmp_path)
    with pytest.warns(UserWarning, match=r"batches of 8.*batches of 4.*starts again"):
        assert len(list(second.dataloader)) == 10


def test_options_that_nothing_would_act_on_are_refused():
    with pytest.raises(ValueError, match="need turbo_dataloader"):
        wrap([], turbo_dataloader=False, num_workers=2)
    for workers in ("many", -2):
        with pytest.raises(ValueError, match="num_workers must be 'auto', or a whole number"):
            wrap([], num_workers=workers)
