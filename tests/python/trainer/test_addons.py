import itertools
import sys

import pytest
import torch
from runs import crash_at, make_trainer, quiet
from safetensors.torch import load_file
from support import assert_identical, snapshot

import stoker
from stoker.addons import PrecisionMixerAddon, StateManagerAddon, TensorBoardAddon


class CountingAddon(stoker.AddOnBase):
    @classmethod
    def apply(cls, base_cls):
        class Counting(base_cls):
            def __init__(self, *args, start=0, **kwargs):
                super().__init__(*args, **kwargs)
                self.counter = torch.nn.ParameterDict({"n": torch.tensor(float(start))})
                self.register_state("counter", self.counter)

            def logging(self, step_dict):
                self.counter["n"].data += 1
                super().logging(step_dict)

        return Counting


def test_add_ons_compose_in_any_order(tmp_path):
    (plain := make_trainer(config=quiet(dtype="bf16"))).fit()
    add_ons = [PrecisionMixerAddon, StateManagerAddon, TensorBoardAddon, CountingAddon]
    for index, order in enumerate(itertools.permutations(add_ons)):
        folder = tmp_path / str(index)
        cls = stoker.Trainer.add_on(*order[:2]).add_on(*order[2:])
        trainer = make_trainer(
            cls,
            config=quiet(dtype="auto"),
            precision="bf16",
            save_path=folder,
            log_dir=folder,
            start=10,
        )
        trainer.fit()
        assert_identical(snapshot(trainer.model), snapshot(plain.model))
        assert trainer.counter["n"] == 15
        assert (folder / "model.ckpt").exists()
        assert list(folder.glob("events.out.tfevents.*"))


def test_later_add_ons_wrap_earlier_ones():
    def noting(name):
        class Noting(stoker.AddOnBase):
            @classmethod
            def apply(cls, base_cls):
                def run_batch(self, batch):
                    order.append(name)
                    return base_cls.run_batch(self, batch)

                return type("Noted", (base_cls,), {"run_batch": run_batch})

        return Noting

    order = []
    make_trainer(stoker.Trainer.add_on(noting("inner"), noting("outer")), max_updates=1).fit()
    assert order == ["outer", "inner"]
    assert stoker.trainer.addons.StateManagerAddon is StateManagerAddon


def test_an_add_ons_state_resumes_and_a_new_one_starts_afresh(tmp_path):
    make_trainer(run_dir=tmp_path).fit()
    cls = stoker.Trainer.add_on(CountingAddon)
    with pytest.warns(UserWarning, match="counter' starts afresh"):
        make_trainer(cls, run_dir=tmp_path, epochs=2).fit()
    crash_at(make_trainer(cls, run_dir=tmp_path, epochs=3), 13)
    (trainer := make_trainer(cls, run_dir=tmp_path, epochs=3)).fit()
    assert trainer.counter["n"] == 10


@pytest.mark.parametrize(("save_format", "read"), [("ckpt", torch.load), ("safetensor", load_file)])
def test_the_state_manager(save_format, read, tmp_path):
    def make(seed=0):
        return make_trainer(
            stoker.Trainer.add_on(StateManagerAddon),
            save_path=tmp_path,
            save_format=save_format,
            schedule=lambda optimizer: stoker.create_cosine_schedule(optimizer, 0, 20),
            mode="max",
            seed=seed,
        )

    first = make()
    first.run(1, first.train_loader)
    best = snapshot(first.model)
    first.run(2, first.train_loader)
    assert first.best.epoch == 1
    (saved,) = tmp_path.glob("model.*")
    assert_identical([read(saved)[name] for name in first.model.state_dict()], best)

    (second := make(seed=1)).load_state()
    assert second.run(2, second.train_loader) == first.history
    assert_identical(snapshot(second.model), snapshot(first.model))
    second.load_best()
    assert_identical(snapshot(second.model), best)

    first.save_state()
    second.load_state()
    assert second.updates == 15
    assert_identical(read(first.save_model("v1.2")), dict(first.model.state_dict()))
    optimizer, scheduler = read(first.save_optimizer()), read(first.save_scheduler())
    if save_format == "ckpt":
        second.optimizer.load_state_dict(optimizer)
        second.scheduler.load_state_dict(scheduler)
    else:
        assert_identical(
            optimizer["state/0.bias/exp_avg"], first.optimizer.state[first.model[0].bias]["exp_avg"]
        )


def test_mistakes_are_named(tmp_path, monkeypatch):
    def refused(add_on, error, message, **options):
        with pytest.raises(error, match=message):
            make_trainer(stoker.Trainer.add_on(add_on), **options)

    refused(int, TypeError, "derived from AddOnBase")
    refused(stoker.AddOnBase, NotImplementedError, "must override apply")
    refused(TensorBoardAddon, TypeError, "save_path", save_path=tmp_path)
    refused(StateManagerAddon, ValueError, "unknown save_format 'pickle'", save_format="pickle")
    refused(PrecisionMixerAddon, ValueError, "give only one", precision="bf16")
    refused(
        stoker.WandBLoggerAddon, ValueError, "has 'neptune'.*add its", web_logger={"neptune": {}}
    )
    refused(
        stoker.MLflowLoggerAddon,
        ValueError,
        "mean 'tracking_uri'",
        web_logger={"mlflow": {"tracking_url": ""}},
    )
    monkeypatch.setitem(sys.modules, "wandb", None)
    refused(stoker.WandBLoggerAddon, ImportError, r"stoker\[wandb\]")
