"""The Lightning plugin, against the same Trainer in fp32."""

import logging
import pickle

import lightning as L
import pytest
import ranks
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import amp_kit
from amp_kit.integrations.lightning import AMPPrecision

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:GPU available but not used"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec"),
]
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
both_dtypes = pytest.mark.parametrize("dtype", HALVES)


@pytest.fixture(autouse=True)
def _quiet(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.WARNING, "lightning.pytorch")


class Regression(L.LightningModule):
    """Its step goes around `forward`, and computes with a weight of its own."""

    def __init__(self, optimizer=None):
        super().__init__()
        torch.manual_seed(1)
        self.net = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4))
        self.mix = nn.Parameter(torch.randn(4, 2) / 2)
        self.criterion = nn.MSELoss()
        self.optimizer = optimizer or (lambda params: torch.optim.SGD(params, lr=0.05))

    def training_step(self, batch, index):
        x, y = batch
        return self.criterion(self.net(x) @ self.mix, y)

    def validation_step(self, batch, index):
        self.log("loss", self.training_step(batch, index))

    def configure_optimizers(self):
        optimizer = self.optimizer([p for p in self.parameters() if p.requires_grad])
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def batches(poisoned=None, dtype=torch.float32):
    generator = torch.Generator().manual_seed(2)
    x = torch.randn(32, 6, generator=generator)
    y = x[:, :2] * 2 + 1
    if poisoned is not None:
        x[poisoned * 8] = torch.inf
    return DataLoader(TensorDataset(x.to(dtype), y.to(dtype)), batch_size=8)


def plugin(dtype, **options):
    if dtype == "fp16":  # low enough that no step is skipped, and it moves during a short run
        options.setdefault("loss_scale", amp_kit.DynamicGradScaler(256, growth_interval=3))
    return AMPPrecision(dtype=dtype, **options)


def trainer(precision=None, **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    options = {"max_epochs": 2, "enable_checkpointing": False, **quiet, **options}
    return L.Trainer(accelerator="cpu", plugins=precision, **options)


def weights(module):
    return torch.cat([p.detach().flatten() for p in module.parameters()])


def update(module, precision=None, data=None, **options):
    start = weights(module)
    trainer(precision, **options).fit(module, data or batches())
    return weights(module) - start


def assert_follows(actual, expected, dtype):
    assert expected.norm() > 0
    assert (actual - expected).norm() < {"bf16": 0.03, "fp16": 0.004}[dtype] * expected.norm()


def assert_same_state(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


@both_dtypes
@pytest.mark.parametrize("mode", [{}, {"mode": "torch"}, {"mode": "apex", "opt_level": "O2"}])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2},
        {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"},
    ],
)
def test_updates_follow_fp32(dtype, mode, options):
    actual = update(Regression(), plugin(dtype, **mode), **options)
    assert_follows(actual, update(Regression(), **options), dtype)


@both_dtypes
def test_an_optimizer_without_a_fused_step_follows_fp32(dtype):
    def model():
        return Regression(lambda params: torch.optim.ASGD(params, lr=0.05))

    options = {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2}
    assert_follows(update(model(), plugin(dtype), **options), update(model(), **options), dtype)


def test_fp8_goes_by_the_whole_modules_names(caplog):
    actual = update(Regression(), plugin("bf16", fp8="*.*", keep_fp32="net.3"))
    assert "FP8 is on in 1 layer: net.0." in caplog.text
    half = update(Regression(), plugin("bf16", keep_fp32="net.3"))
    assert 0.003 < (actual - half).norm() / half.norm() < torch.finfo(torch.float8_e4m3fn).eps
    with pytest.raises(ValueError, match="'0' matches no module"):
        update(Regression(), plugin("bf16", fp8="0"))


def test_an_option_that_is_a_generator_serves_every_run(caplog):
    module = Regression()
    runner = trainer(plugin("bf16", fp8=(layer for layer in module.net[:1])))
    runner.fit(module, batches())
    runner.validate(module, batches(), verbose=False)
    assert caplog.text.count("FP8 is on in 1 layer") == 2


def test_max_grad_norm_clips_as_the_trainer_would():
    actual = update(Regression(), plugin("fp16", max_grad_norm=0.3))
    assert_follows(actual, update(Regression(), gradient_clip_val=0.3), "fp16")


@both_dtypes
@pytest.mark.parametrize("mode", ["naive", "torch"])
def test_layers_compute_in_half_and_the_step_gets_fp32(dtype, mode):
    module, seen = Regression(), {}
    for name in ("net.0", "net.3", "net"):
        module.get_submodule(name).register_forward_hook(
            lambda _, __, out, name=name: seen.update({name: out.dtype})
        )
    update(module, plugin(dtype, mode=mode, keep_fp32="net.3"), max_steps=1)
    assert seen == {"net.0": HALVES[dtype], "net.3": torch.float32, "net": torch.float32}


@pytest.mark.parametrize("reader", ["module", "callback", "clipping"])
def test_hooks_before_the_step_see_true_gradients(reader):
    def norms(precision):
        module, seen, callbacks = Regression(), [], []

        def look(*_, **__):
            seen.append(module.net[0].weight.grad.norm().item())

        if reader == "callback":
            callbacks.append(LambdaCallback(on_before_optimizer_step=look))
        else:
            hook = (
                "on_before_optimizer_step" if reader == "module" else "configure_gradient_clipping"
            )
            setattr(module, hook, look)
        update(module, precision, callbacks=callbacks, max_steps=3)
        return seen

    expected = norms(None)
    assert len(expected) == 3
    assert norms(plugin("fp16")) == pytest.approx(expected, rel=0.01)


@both_dtypes
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_an_overflow_is_skipped_though_it_is_clipped(dtype, algorithm):
    module = Regression()
    options = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": algorithm, "max_steps": 1}
    assert not update(module, plugin(dtype), batches(poisoned=0), **options).any()
    assert module.trainer.optimizers[0].last_step.skipped


@both_dtypes
def test_an_overflow_stays_out_of_the_running_statistics(dtype):
    module = Regression()
    assert update(module, plugin(dtype), batches(poisoned=0)).isfinite().all()
    assert module.net[1].running_var.isfinite().all()


@both_dtypes
@pytest.mark.parametrize("saved", ["during the fit", "after it"])
def test_resume_is_bit_identical(dtype, saved, tmp_path):
    def model():
        return Regression(lambda params: torch.optim.AdamW(params, lr=0.01))

    options = {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2}
    unbroken, resumed = model(), model()
    trainer(plugin(dtype), max_epochs=4, **options).fit(unbroken, batches())
    saver = ModelCheckpoint(tmp_path / "saved")
    first = trainer(plugin(dtype), enable_checkpointing=True, callbacks=saver, **options)
    first.fit(model(), batches())
    if saved == "after it":
        first.save_checkpoint(saver.best_model_path)
    second = trainer(plugin(dtype), max_epochs=4, **options)
    with pytest.warns(UserWarning, match="callbacks used to create the checkpoint"):
        second.fit(resumed, batches(), ckpt_path=saver.best_model_path, weights_only=True)
    assert_same_state(resumed, unbroken)
    scales = {m.trainer.optimizers[0].loss_scale for m in (resumed, unbroken)}
    assert scales == {1024 if dtype == "fp16" else 1}


class Wide(Regression):
    """Among so many weights, some masters pass through the bf16 value of their start."""

    def __init__(self):
        super().__init__(lambda params: torch.optim.AdamW(params, lr=1e-3))
        self.net[3], self.losses = nn.Sequential(nn.Linear(16, 4096), nn.Linear(4096, 4)), []

    def on_before_backward(self, loss):
        self.losses.append(loss.item())


@pytest.mark.parametrize("options", [{"lean": True}, {"lean": True, "dither": True}], ids=str)
def test_lean_masters_come_back_whole_and_resume(options, tmp_path):
    def note_masters(trainer, module):
        masters.update({p: trainer.optimizers[0].master(p) for p in module.parameters()})

    unbroken, stopped, resumed, masters = Wide(), Wide(), Wide(), {}
    trainer(plugin("bf16", **options), max_epochs=4).fit(unbroken, batches())
    first = trainer(plugin("bf16", **options), callbacks=LambdaCallback(on_train_end=note_masters))
    first.fit(stopped, batches())
    for p in stopped.parameters():  # one that is back at its start gets the bits beyond split8's
        torch.testing.assert_close(p.detach(), masters[p], rtol=2**-15, atol=0)
    first.save_checkpoint(path := tmp_path / "saved.ckpt")
    trainer(plugin("bf16", **options), max_epochs=4).fit(resumed, batches(), ckpt_path=path)
    assert stopped.losses + resumed.losses == unbroken.losses


def test_a_checkpoint_holds_the_weights_in_full(tmp_path):
    module, saver = Regression(), ModelCheckpoint(tmp_path / "saved")
    module.net[0].requires_grad_(False)
    update(module, plugin("bf16"), enable_checkpointing=True, callbacks=saver)
    assert_same_state(Regression.load_from_checkpoint(saver.best_model_path), module)


@both_dtypes
def test_the_module_comes_back_plain_with_its_low_bits(dtype):
    module = Regression(lambda params: torch.optim.SGD(params, lr=1e-6))
    module.net[0].requires_grad_(False)
    frozen = module.net[0].weight.clone()
    moved = update(module, plugin(dtype), gradient_clip_val=1.0)
    assert 0 < moved.abs().max() < 1e-5
    assert torch.equal(module.net[0].weight, frozen)
    assert b"amp_kit._stored" not in pickle.dumps(module.net)
    module.training_step(next(iter(batches())), 0).backward()
    assert module.mix.grad.dtype == torch.float32


def test_the_module_may_go_on_in_plain_half():
    module = Regression()
    update(module, plugin("bf16"), max_steps=1)
    trainer(max_steps=1).fit(module.bfloat16(), batches(dtype=torch.bfloat16))
    assert module.trainer.global_step == 1


def test_the_module_comes_back_after_an_error():
    module, start = Regression(), weights(Regression())
    with pytest.raises(amp_kit.NonFiniteError):
        update(module, plugin("fp16", max_skipped_steps=1), batches(poisoned=0))
    assert torch.equal(weights(module), start)


@both_dtypes
def test_validate_and_fit_may_follow_each_other(dtype):
    def run(precision):
        module, one = Regression(), trainer(precision, max_epochs=1, gradient_clip_val=0.3)
        start = weights(module)
        losses = [one.validate(module, batches(), verbose=False)[0]["loss"]]
        assert torch.equal(weights(module), start)
        for epochs in (1, 2):
            one.fit_loop.max_epochs = epochs
            one.fit(module, batches())
            losses.append(one.validate(module, batches(), verbose=False)[0]["loss"])
        return losses, weights(module) - start

    (losses, actual), (expected_losses, expected) = run(plugin(dtype)), run(None)
    assert_follows(actual, expected, dtype)
    assert losses == pytest.approx(expected_losses, rel=0.01)
    assert losses[0] != expected_losses[0]  # it did run in half


class Adversaries(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.automatic_optimization = False
        self.maker, self.critic = nn.Linear(6, 2), nn.Linear(2, 1)

    def training_step(self, batch, index):
        x, real = batch
        losses = (
            lambda: F.softplus(-self.critic(self.maker(x))).mean(),
            lambda: (
                F.softplus(self.critic(self.maker(x))) + F.softplus(-self.critic(real))
            ).mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss())
            self.clip_gradients(optimizer, 0.2, "norm")
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(m.parameters(), lr=0.1) for m in (self.maker, self.critic)]


@both_dtypes
def test_manual_optimization_with_two_optimizers_follows_fp32(dtype):
    module = Adversaries()
    assert_follows(update(module, plugin(dtype)), update(Adversaries()), dtype)
    assert module.trainer.optimizers[1].loss_scale == (1024 if dtype == "fp16" else 1)


def test_lbfgs_follows_fp32():
    def run(precision):
        module = Regression(lambda params: torch.optim.LBFGS(params, lr=0.3, max_iter=2))
        return update(module, precision, max_steps=1)

    actual, expected = run(plugin("fp16")), run(None)
    assert (actual - expected).norm() < 0.05 * expected.norm()  # it divides by a difference


def test_a_step_that_returns_none_changes_nothing():
    module = Regression()
    module.training_step = lambda batch: None
    with pytest.warns(UserWarning, match="returned `None`"):
        assert not update(module, plugin("fp16"), gradient_clip_val=1.0).any()


def test_a_fit_without_an_optimizer_runs():
    module = Regression()
    module.configure_optimizers = lambda: None
    with pytest.warns(UserWarning, match="no optimizer"):
        assert not update(module, plugin("fp16")).any()


def test_the_learning_rate_finder_leaves_the_weights_alone():
    module = Regression()
    module.lr, start = 0.1, weights(module)
    found = Tuner(trainer(plugin("bf16"))).lr_find(module, batches(), num_training=30)
    assert min(found.results["loss"][1:]) < found.results["loss"][1]
    assert torch.equal(weights(module), start)


def test_an_optimizer_put_in_later_is_refused():
    swap = LambdaCallback(on_train_start=lambda t, _: t.strategy.setup_optimizers(t))
    with pytest.raises(TypeError, match="configure_optimizers"):
        update(Regression(), plugin("bf16"), callbacks=swap)


def test_a_converted_module_is_refused():
    module = Regression()
    amp_kit.convert(module, torch.optim.SGD(module.parameters()))
    with pytest.raises(ValueError, match="plugin converts"):
        update(module, plugin("bf16"))


def test_bad_options_are_refused():
    with pytest.raises(TypeError, match="Did you mean 'keep_fp32'"):
        AMPPrecision(keep_fp23="net")
    with pytest.raises(ValueError, match="Did you mean 'naive'"):
        AMPPrecision("native")
    with pytest.raises(ValueError, match="matches no module"):
        update(Regression(), plugin("bf16", keep_fp32="3"))


class RunningRanks(LightningEnvironment):
    creates_processes_externally = True

    def local_rank(self):
        return torch.distributed.get_rank()


def update_under_ddp(dtype):
    plugins = [RunningRanks(), *([plugin(dtype)] if dtype else [])]
    module, options = Regression(), {"gradient_clip_val": 0.3, "accumulate_grad_batches": 2}
    start, one = weights(module), trainer(plugins, strategy="ddp", devices=2, **options)
    for epochs in (2, 4):
        one.fit_loop.max_epochs = epochs
        one.fit(module, batches())
    return weights(module) - start


@pytest.mark.slow
def test_ddp_follows_fp32_and_its_ranks_agree():
    try:
        expected = ranks.run(2, update_under_ddp, None)[0]
        for dtype in HALVES:
            first, second = ranks.run(2, update_under_ddp, dtype)
            assert torch.equal(first, second)
            assert_follows(first, expected, dtype)
    finally:
        ranks.close_all()


class Waves(L.LightningModule):
    """Its step computes with a parameter of its own, one in a list, and a sum."""

    def __init__(self):
        super().__init__()
        self.phase, self.more = (
            nn.Parameter(torch.tensor(1000.3)),
            nn.ParameterList([torch.ones(1) / 3]),
        )
        self.waves = nn.Sequential(nn.Identity(), nn.Linear(1, 1))
        self.waves[0].register_forward_hook(lambda _, args, time: time.sin())
        self.losses = []

    def training_step(self, time, _):
        rows = self.waves[1].bias.expand(1001).sum() / self.waves[1].bias.item()
        self.losses.append([self.waves(time), (self.phase + 1000 * self.more[0]).sin(), rows])
        return sum(x.sum() for x in self.losses[-1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


@both_dtypes
def test_a_step_has_its_inputs_free_parameters_and_sums_in_fp32(dtype):
    module, time = Waves(), torch.tensor([613.0])
    module.training_step(time, 0)
    data = DataLoader([time], batch_size=None)
    trainer(AMPPrecision(dtype=dtype, loss_scale=1), max_epochs=1).fit(module, data)
    expected, actual = module.losses
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=2**-7)
    torch.testing.assert_close(actual[1:], expected[1:])
