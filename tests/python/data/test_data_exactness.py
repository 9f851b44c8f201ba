"""Loaders beside a plain loop whose training draws too: unbroken, resumed and taken back."""

import itertools
import random

import numpy as np
import pytest
import torch
from runs import Augmented, make_trainer, quiet, samples, seed_everything
from support import accelerate, assert_identical
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    get_worker_info,
)

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

INEXACT = "may not see the data that the unbroken run would"
HIDDEN = {}
"""Stands for a module's own variables, which no look at a data set finds."""


def wrap(loader, **options):
    return accelerate(torch.nn.Linear(1, 1), loader=loader, **options)


def noise():
    """An odd count of normal numbers, so that each generator keeps one over."""
    return torch.randn(1).item() + random.gauss(0, 1) + np.random.randn()


def train():
    return noise() + torch.rand(700).sum().item() + np.random.rand(400).sum()


class Wandering:
    """A sampler that draws as it goes, and once more at its end."""

    def __len__(self):
        return 22

    def __iter__(self):
        at = 0
        for _ in range(22):
            yield (at := (at + int(100 * noise())) % 37)
        noise()


class Eager:
    def __len__(self):
        return 5

    def __iter__(self):
        return iter(torch.randperm(20).view(5, 4).tolist())


class Buffered(IterableDataset):
    """Shuffles through a buffer with the global generators."""

    def __iter__(self):
        info, buffer = get_worker_info(), []
        for index in range(info.id, 22, info.num_workers) if info else range(22):
            buffer.append(index + noise())
            if len(buffer) > 5:
                yield buffer.pop(random.randrange(len(buffer)))
        yield from buffer
        noise()


class Rewinding(IterableDataset):
    """Is back at its start as soon as it has ended."""

    position = 0

    def __iter__(self):
        while self.position < 39:
            self.position += 1
            yield self.position + noise()
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Forgetful(Rewinding):
    """Its state leaves out its buffer."""

    def __iter__(self):
        rows = super().__iter__()
        while buffer := list(itertools.islice(rows, 13)):
            yield from reversed(buffer)


class Bare:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return range(5)[index] + noise()


def reseed_numpy(_):
    np.random.seed(torch.initial_seed() % 2**32)


LOADERS = {
    "augmented": lambda: DataLoader(Augmented(22), 4, shuffle=True),
    "wandering": lambda: DataLoader(Augmented(), 4, sampler=Wandering(), drop_last=True),
    "gathered, persistent": lambda: DataLoader(
        samples(22), 4, True, num_workers=1, persistent_workers=True
    ),
    "workers": lambda: DataLoader(Augmented(), 3, sampler=Wandering(), num_workers=2),
    "persistent": lambda: DataLoader(
        Augmented(),
        batch_sampler=Eager(),
        num_workers=2,
        persistent_workers=True,
        worker_init_fn=reseed_numpy,
    ),
    "bare": Bare,
    "stream": lambda: DataLoader(Buffered(), 4),
    "persistent stream": lambda: DataLoader(
        Buffered(), 4, drop_last=True, num_workers=2, persistent_workers=True
    ),
    "rewinding": lambda: DataLoader(Rewinding(), 2),
    "forgetful": lambda: DataLoader(Forgetful(), 2),
}


def passes(loader, count):
    return [(batch, train()) for _ in range(count) for batch in loader]


def finish(accelerator, epochs=3):
    return passes(accelerator.dataloader, epochs - accelerator.dataloader.epoch)


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_is_the_plain_loops_however_it_is_stopped(kind, tmp_path):
    seed_everything()
    expected = passes(LOADERS[kind](), 3)
    size = len(expected) // 3

    used, seen, states = wrap(LOADERS[kind]()), [], {}
    seed_everything()
    states[0] = used.state_dict()
    for epoch in range(3):
        for batch in used.dataloader:
            seen.append((batch, train()))
            if len(seen) in (size, 2 * size - 2):
                used.save(tmp_path / str(len(seen)))
                states[len(seen)] = used.state_dict()
        if epoch == 0:
            used.save(tmp_path / "between")
    assert_identical(seen, expected)

    for name, done in {str(size): size, "between": size, str(2 * size - 2): 2 * size - 2}.items():
        seed_everything(99)
        (fresh := wrap(LOADERS[kind]())).load(tmp_path / name)
        assert_identical(finish(fresh), expected[done:])
    for done in (0, 2 * size - 2):
        next(iter(used.dataloader))
        used.load_state_dict(states[done])
        assert_identical(finish(used), expected[done:])


@pytest.mark.parametrize("kind", ["wandering", "workers"])
def test_the_trainer_reads_as_a_plain_loop_over_many_calls(kind):
    seed_everything()
    expected = passes(LOADERS[kind](), 2)
    seen = []

    def forward(model, batch):
        seen.append((batch, train()))
        return sum(each.sum() for each in model.parameters())

    options = {"val_loader": None, "forward_fn": forward, "config": quiet(num_workers=-1)}
    trainer = make_trainer(train_loader=LOADERS[kind](), **options)
    seed_everything()
    for trainer.max_updates in (2, len(expected)):
        history = trainer.fit()
    assert_identical(seen, expected)
    assert len(history["train_loss"]) == 2


class Labels(Dataset):
    def __init__(self):
        self.labels, self.epoch = np.zeros(4), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.labels[index] + 100 * self.epoch


@pytest.mark.parametrize("workers", [0, 1])
def test_changes_in_place_and_the_scripts_own_epochs_are_seen(workers, set_threads):
    set_threads(1)  # An idle core must not bring workers.
    seen = []
    for adapt in (lambda loader: loader, lambda loader: wrap(loader).dataloader):
        loader = adapt(DataLoader(data := Labels(), 2, num_workers=workers))
        for epoch in range(1, 4):
            data.set_epoch(epoch)
            data.labels += 1
            seen.extend(loader)
    assert_identical(seen[6:], seen[:6])


def test_gathered_tensors_and_subsets_may_change_within_a_pass():
    subset = Subset(data := samples(), [0, 1, 2, 3])
    batches = iter(wrap(DataLoader(subset, 2)).dataloader)
    next(batches)
    data.tensors, subset.indices[3] = (torch.arange(37),), -1
    assert next(batches)[0].tolist() == [2, 36]


def test_a_sampler_that_adapts_is_not_read_ahead():
    class Following:
        wanted = 0

        def __iter__(self):
            for _ in range(4):
                yield self.wanted

    seen = []
    for batch in wrap(DataLoader(range(9), sampler=(sampler := Following()))).dataloader:
        seen.append(batch.item())
        sampler.wanted += 2
    assert seen == [0, 2, 4, 6]


class HiddenNoise(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return HIDDEN["generator"].random()


class HiddenStream(IterableDataset):
    def __iter__(self):
        return (HIDDEN["generator"].random() for _ in range(8))


class HiddenOrder:
    def __iter__(self):
        return iter(HIDDEN["generator"].sample(range(8), 8))


HIDING = {
    "data set": lambda: DataLoader(HiddenNoise(), 2),
    "sampler": lambda: DataLoader(range(8), 2, sampler=HiddenOrder()),
    "stream": lambda: DataLoader(HiddenStream(), 2),
    "workers": lambda: DataLoader(HiddenNoise(), 2, num_workers=1, persistent_workers=True),
    "stream's workers": lambda: DataLoader(
        HiddenStream(), 2, num_workers=1, persistent_workers=True
    ),
}


def script(make):
    HIDDEN["generator"] = random.Random(1)
    return wrap(make())


@pytest.mark.parametrize("within", [0, 2])
@pytest.mark.parametrize("kind", HIDING)
def test_state_that_no_checkpoint_has_is_found_out(kind, within):
    first = script(HIDING[kind])
    list(first.dataloader)
    list(itertools.islice(first.dataloader, within))
    state = first.state_dict()
    (second := script(HIDING[kind])).load_state_dict(state)
    with pytest.warns(UserWarning, match=INEXACT):
        assert len(list(second.dataloader)) == 4 - within


def test_such_state_resumes_exactly_once_it_is_registered():
    class Generator:
        def state_dict(self):
            return HIDDEN["generator"].getstate()

        def load_state_dict(self, state):
            HIDDEN["generator"].setstate(state)

    (first := script(HIDING["data set"])).register_state("generator", generator := Generator())
    list(first.dataloader)
    state, expected = first.state_dict(), list(first.dataloader)
    (second := script(HIDING["data set"])).register_state("generator", generator)
    second.load_state_dict(state)
    assert_identical(list(second.dataloader), expected)


def test_another_order_is_found_out():
    def ordered(seed):
        return wrap(DataLoader(range(8), 2, sampler=DistributedSampler(range(8), 1, 0, seed=seed)))

    next(iter((first := ordered(0)).dataloader))
    (second := ordered(1)).load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="the sampler gave another order"):
        list(second.dataloader)


def test_what_a_hook_has_set_in_a_streams_state_is_resumed():
    class Scaled(Rewinding):
        scale = 1

        def __iter__(self):
            return (self.scale * row for row in super().__iter__())

        def state_dict(self):
            return super().state_dict() | {"scale": self.scale}

        def load_state_dict(self, state):
            vars(self).update(state)

    batches = iter((first := wrap(DataLoader(stream := Scaled(), 2))).dataloader)
    list(itertools.islice(batches, 17))
    stream.scale = 5
    state, expected = first.state_dict(), list(batches)
    (second := wrap(DataLoader(Scaled(), 2))).load_state_dict(state)
    assert_identical(list(second.dataloader), expected)


def test_an_iterator_that_is_taken_back_goes_on_and_says_what_is_lost():
    batches = iter((accelerator := wrap(iter(range(9)))).dataloader)
    next(batches)
    state = accelerator.state_dict()
    assert list(itertools.islice(batches, 2)) == [1, 2]
    accelerator.load_state_dict(state)
    with pytest.warns(UserWarning, match="2 of its batches cannot be read again"):
        assert list(accelerator.dataloader) == [*range(3, 9)]


def test_a_shuffled_stream_of_hugging_faces_resumes_with_its_buffer():
    import datasets

    def shuffled():
        stream = datasets.Dataset.from_dict({"id": range(90)}).to_iterable_dataset(num_shards=3)
        return wrap(DataLoader(stream.shuffle(seed=1, buffer_size=20), 3))

    list((first := shuffled()).dataloader)
    list(itertools.islice(batches := iter(first.dataloader), 19))
    state, expected = first.state_dict(), list(batches)
    (second := shuffled()).load_state_dict(state)
    assert_identical(list(second.dataloader), expected)
