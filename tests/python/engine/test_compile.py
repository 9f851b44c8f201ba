"""compile=True, with the real Inductor."""

import copy

import pytest
import torch
from support import accelerate, assert_identical, classify, labelled, small_mlp
from torch import nn
from torch._C import DispatchKey

import stoker

# Inductor's own modules give these as they are imported.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def compiled(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return accelerate(model, optimizer, **{"compile": True, "compile_mode": "default", **options})


def plainly_trained(model, batches, window=1):
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for first in range(0, len(batches), window):
        rows = sum(len(labels) for _, labels in batches[first : first + window])
        for batch in batches[first : first + window]:
            (classify(model, batch) * len(batch[1]) / rows).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def assert_close(model, expected):
    torch.testing.assert_close(model.state_dict(), expected, rtol=1e-4, atol=1e-5)


def test_accumulation_and_changing_shapes_with_the_bare_models_names(tmp_path):
    model = small_mlp()
    batches = [labelled(1, (rows, 12))[0] for rows in (8, 8, 5, 11, 3, 7)]
    expected = plainly_trained(model, batches, window=3)
    accelerator = compiled(model, grad_accum_steps=3, compile_mode="max-autotune-no-cudagraphs")
    assert "has not been called" in accelerator.report().features["compile"]
    for batch in batches:
        accelerator.step(batch, lambda model, batch: {"loss": classify(model, batch)})
    assert accelerator.report().features["compile"].endswith("graphs compiled: 2")
    assert_close(model, expected)
    accelerator.save(tmp_path / "saved")
    stoker.export_weights(tmp_path / "saved", tmp_path / "weights.pt")
    small_mlp().load_state_dict(torch.load(tmp_path / "weights.pt"), strict=True)


def test_products_and_dropout_of_any_size_share_a_graph():
    model = nn.Sequential(nn.Linear(12, 5, bias=False), nn.Dropout(0.1))
    accelerator = compiled(model)
    for rows in (4, 5, 6, 7):
        accelerator.step(torch.randn(rows, rows + 4, 12), lambda model, batch: model(batch).mean())
    assert accelerator.report().features["compile"].endswith("graphs compiled: 2")


def test_a_tuned_graph_for_any_size_does_not_keep_the_size_that_it_was_tuned_for():
    def forward(model, x):
        y = model(x).float()
        z = y.tanh()
        return (y @ z @ z).square().mean()

    model = nn.Linear(8, 8)
    accelerator = compiled(model, dtype="bf16", compile_mode="max-autotune")
    for rows in (24, 32):
        x = torch.randn(rows, 8, 8)
        with torch.no_grad():
            expected = forward(model, x)
        torch._dynamo.maybe_mark_dynamic(x, 0)  # Spares the graph for the first shape alone.
        torch.testing.assert_close(accelerator.step(x, forward), expected, rtol=2e-2, atol=0)
    assert accelerator.report().features["compile"].endswith("graphs compiled: 1")


def test_shapes_that_changed_in_one_run_do_not_slow_the_next():
    for _ in range(2):
        accelerator = compiled(nn.Linear(3, 2))
        for rows in (4, 5):
            accelerator.step(torch.ones(rows, 3), lambda model, batch: model(batch).sum())
        # One for the first shape alone, and one for any.
        assert accelerator.report().features["compile"].endswith("graphs compiled: 2")


def test_no_route_hides_one_of_torchs_decompositions():
    with accelerate(small_mlp()).scope():
        pass
    for key in (DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA):
        names = torch._C._dispatch_get_registrations_for_dispatch_key(key.name)
        ours = [name for name in names if "stoker/dispatch" in torch._C._dispatch_dump(name)]
        assert "aten::matmul" in ours
        for name in ours:
            packet, _, overload = name.removeprefix("aten::").partition(".")
            kernels = getattr(getattr(torch.ops.aten, packet), overload or "default").py_kernels
            assert key in kernels or DispatchKey.CompositeImplicitAutograd not in kernels, name


def test_code_that_dynamo_gives_up_on_is_reported():
    def forward(model, batch):
        for _ in range(2):
            torch._dynamo.graph_break()
            loss = classify(model, batch)
        return loss

    model, batches = small_mlp(), labelled(1)
    expected, accelerator = plainly_trained(model, batches), compiled(model)
    accelerator.step(batches[0], forward)
    assert "eagerly" in accelerator.report().features["compile"]
    assert_close(model, expected)


class Block(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(12, 64), nn.BatchNorm1d(64), nn.Linear(64, 12)
        self.breaks = breaks

    def forward(self, x):
        hidden = self.norm(self.up(x)).tanh()
        if self.breaks and hidden.sum() > 1e9:
            raise OverflowError
        return x + self.down(hidden)


@pytest.mark.parametrize("breaks", [False, True])
def test_recomputation_saves_less_and_moves_the_statistics_once(breaks):
    model = nn.Sequential(Block(breaks), Block(breaks), nn.Linear(12, 5))
    batches = labelled(2, (32, 12))
    expected = plainly_trained(model, batches)
    accelerator, shapes = compiled(model, gradient_checkpointing=True), set()

    def note(tensor):
        shapes.add(tuple(tensor.shape))
        return tensor

    accelerator.step(batches[0], classify)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        accelerator.step(batches[1], classify)
    assert (32, 12) in shapes
    assert (32, 64) not in shapes
    assert_close(model, expected)
    features = accelerator.report().features
    assert features["recomputation"].startswith("0 calls") != breaks
    assert breaks or features["compile"].endswith("graphs compiled: 1")


def test_a_wide_head_stays_out_of_the_graph_and_skips_ignored_rows():
    model = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 4099))
    batches = [labelled(1, (rows, 12), 4099)[0] for rows in (150, 150, 170)]
    for _, labels in batches:
        labels[::2] = -100
    expected, accelerator = plainly_trained(model, batches), compiled(model)
    for batch in batches:
        accelerator.step(batch, classify)
    assert_close(model, expected)
    assert accelerator.report().work["ignored_logits"] == 3 * 235 * model[2].weight.numel()


def test_a_run_with_dropout_resumes_bit_for_bit(tmp_path):
    model, batches = small_mlp(0.5), labelled(4)
    unbroken, resumed = compiled(model), compiled(small_mlp(0.5))
    for number, batch in enumerate(batches):
        if number == 2:
            unbroken.save(tmp_path)
        unbroken.step(batch, classify)
    resumed.load(tmp_path)
    for batch in batches[2:]:
        resumed.step(batch, classify)
    assert_identical(resumed.model.state_dict(), model.state_dict())


def test_a_trainer_compiles_its_step_once():
    model, batches = small_mlp(), labelled(12)
    expected = plainly_trained(model, batches)
    config = stoker.AcceleratorConfig(compile=True, compile_mode="default", max_grad_norm=0)
    trainer = stoker.Trainer(
        model,
        torch.optim.SGD(model.parameters(), lr=0.1),
        batches,
        batches[:1],
        loss_fn=lambda output, batch: nn.functional.cross_entropy(output, batch[1]),
        config=config,
        device="cpu",
    )
    trainer.fit()
    assert trainer.report().features["compile"].endswith("graphs compiled: 1")
    assert_close(model, expected)


@pytest.mark.filterwarnings("ignore:dynamo_pgo force disabled")
def test_without_a_cpp_compiler_it_falls_back_and_says_so():
    from torch._inductor import config

    model, batches = nn.Sequential(nn.Linear(12, 7), nn.BatchNorm1d(7)), labelled(3)
    expected = plainly_trained(model, batches)
    accelerator = compiled(model)
    broken = config.patch({"cpp.cxx": ("/no/such/compiler",), "force_disable_caches": True})
    with broken, pytest.warns(UserWarning, match="torch.compile failed, so the step runs eagerly"):
        accelerator.step(batches[0], classify)
    for batch in batches[1:]:
        accelerator.step(batch, classify)
    assert "compiler" in accelerator.report().features["compile"]
    assert_close(model, expected)


def test_the_users_own_error_arrives_as_it_is():
    accelerator = compiled(small_mlp())
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        accelerator.step(labelled(1, (8, 11))[0], classify)
    assert accelerator.updates == 0


@pytest.mark.parametrize(
    ("options", "clash"),
    [({"memory_budget": "1GiB"}, "memory_budget"), ({"dtype": "f8_e4m3"}, "FP8")],
)
def test_what_compiled_code_would_hide_is_refused(options, clash):
    with pytest.raises(ValueError, match=f"compile=True cannot be used.*{clash}"):
        compiled(small_mlp(), **options)


def test_verify_plan_and_offloaded_models_refuse_it():
    model, config = small_mlp(), stoker.AcceleratorConfig(compile=True)
    with pytest.raises(ValueError, match=r"compile=True.*verify"):
        stoker.verify(model, torch.optim.SGD, labelled(1), classify, config)
    with pytest.raises(ValueError, match=r"compile=True.*plan"):
        stoker.plan(
            model, torch.optim.SGD(model.parameters()), labelled(1)[0], classify, None, config
        )
    with pytest.raises(ValueError, match=r"compile=True.*RAMVRAMModel"):
        compiled(stoker.RAMVRAMModel(model, "cpu"))


def test_it_is_off_on_a_cpu_unless_it_is_asked_for():
    assert accelerate(small_mlp()).report().features["compile"] == "off"
    state = accelerate(small_mlp(), compile_mode="default").report().features["compile"]
    assert state == "off, so compile_mode is not used"
