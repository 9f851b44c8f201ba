"""Ctrl-C and fork(). Each test has a process of its own."""

import pytest
from support import HELPERS, run_python

pytestmark = pytest.mark.slow


def passes(source):
    result = run_python(source, PYTHONPATH=str(HELPERS), OMP_NUM_THREADS="1")
    assert (result.returncode, result.stdout) == (0, "passed\n"), result.stderr
    assert "Exception ignored" not in result.stderr


def test_ctrl_c_at_any_point_of_a_recomputed_step_or_a_validation_harms_nothing():
    passes(
        """
        import copy, itertools, sys, torch, stoker
        from support import accelerate
        from torch import nn

        def interrupted(work, place):
            "As Ctrl-C is raised: on entering a function, or on the return of a built-in one."
            events = itertools.count()

            def interrupt(frame, event, _):
                is_finalizer = frame.f_code.co_name in ("remove", "_remove", "__del__")
                in_generator = frame.f_code.co_flags & 0x20 and event == "call"
                if event in ("call", "c_return") and next(events) >= place:
                    if not is_finalizer and not in_generator:
                        raise KeyboardInterrupt

            try:
                sys.setprofile(interrupt)
                work()
                sys.setprofile(None)
            except KeyboardInterrupt as error:
                return error

        def forward(model, batch):
            return model(batch).square().mean()

        def make():
            blocks = [nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in "ab"]
            return nn.Sequential(*blocks)

        batch = torch.randn(4, 8)
        for budget in (None, "1GiB"):
            model = make()
            accelerator = accelerate(model, gradient_checkpointing=True, memory_budget=budget)
            accelerator.step(batch, forward)
            attributes, errors = [set(vars(each)) for each in model.modules()], []
            for place in itertools.count(0, 1 if budget is None else 23):
                # A prompt keeps the error, and with it every frame.
                errors[:] = [interrupted(lambda: accelerator.step(batch, forward), place)]
                assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None, place
                assert [set(vars(each)) for each in model.modules()] == attributes, place
                if errors == [None]:
                    break
            assert place > 100
            plain = copy.deepcopy(model)
            forward(plain, batch).backward()
            torch.optim.SGD(plain.parameters(), 1).step()
            accelerator.step(batch, forward)
            torch.testing.assert_close(model.state_dict(), plain.state_dict())

        config = stoker.AcceleratorConfig(verbose=False, memory_budget="1GiB")
        model = make()[0]
        optimizer = torch.optim.Adagrad(model.parameters())
        trainer = stoker.Trainer(model, optimizer, None, [batch], forward_fn=forward, config=config)
        trainer.validate()
        for place in itertools.count(0, 2):
            try:
                if interrupted(trainer.validate, place) is None:
                    break
            except KeyboardInterrupt:
                pass
            assert all(each.training for each in model.modules()), place
        assert place > 100
        print("passed")
        """
    )


def test_a_child_has_its_own_offloaded_weights_and_waits_for_nothing_of_its_parents():
    passes(
        """
        import os, signal, tempfile, torch
        from support import accelerate, assert_identical, snapshot
        from torch import nn

        def make(**options):
            torch.manual_seed(0)
            model = nn.Sequential(*[nn.Linear(128, 128) for _ in range(8)])
            return accelerate(model, torch.optim.AdamW(model.parameters()), **options)

        def step(accelerator, value):
            accelerator.step(torch.full((8, 128), value), lambda m, x: m(x).square().mean())
            return snapshot(accelerator.model)

        ours, free = make(memory_budget="500KiB"), make()
        assert_identical(step(ours, 1.0), step(free, 1.0))
        assert ours.plan.offload_weights
        to_child, to_parent = os.pipe(), os.pipe()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            for each in (ours, free):
                nn.init.zeros_(each.model[0].weight)
            os.write(to_parent[1], b".")
            os.read(to_child[0], 1)  # The parent has trained on.
            assert_identical(snapshot(ours.model), snapshot(free.model))
            assert_identical(step(ours, 3.0), step(free, 3.0))
            raise SystemExit
        os.close(to_parent[1])
        os.read(to_parent[0], 1)
        assert_identical(step(ours, 2.0), step(free, 2.0))
        os.write(to_child[1], b".")
        assert os.waitpid(child, 0)[1] == 0
        assert_identical(step(ours, 4.0), step(free, 4.0))

        # A save is under way, or just over. Neither a child's own nor its exit waits for it.
        with tempfile.TemporaryDirectory() as folder:
            free.register_state("ballast", nn.Linear(4096, 4096))
            free.save(folder + "/parent", background=True)
            if (child := os.fork()) == 0:
                signal.alarm(60)
                free.save(folder + "/child")
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
            free.wait_for_save()
            assert sorted(os.listdir(folder)) == ["child", "parent"]
        print("passed")
        """
    )
