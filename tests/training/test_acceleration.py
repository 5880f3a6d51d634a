"""What makes a run faster leaves it the same run."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from alf_ddp.algorithms import (
    Adam,
    DqnAlgorithm,
    Optimizer,
    PPOAlgorithm,
)
from alf_ddp.environments import create_environment
from alf_ddp.optim.step import Optimizers, ParameterGroup
from alf_ddp.recording.recording import Recording
from alf_ddp.recording.tape import Tape
from alf_ddp.storage.writer import RunWriter
from alf_ddp.train import main
from alf_ddp.training import TrainerConfig, train
from tests.commands import (
    assert_same_run,
    counting_calls,
    execution,
    gin_flags,
    metrics,
    train_here,
    weights,
)
from tests.training.test_equivalence import EPOCHS, FLAGS

RECORDED = [name for name in FLAGS if name.startswith(("ppo", "dqn", "sac", "td3"))]
RECORDED.remove("dqn-own-network")
CARTPOLE = create_environment("CartPole-v1", 2)
FLOAT32 = "--gin_param=TrainerConfig.dtype='float32'"
OVERLAP = "--gin_param=create_environment.overlap=True"
PLAYED = "--gin_param=TrainerConfig.native=False"
PYTHON = "--gin_param=TrainerConfig.record_steps=False"
COMPILE = "--gin_param=TrainerConfig.compile=True"


@pytest.mark.parametrize(
    "name", ["ppo-normalized", "ppo-lstm", "dqn", "sac-discrete", "td3-normalized"]
)
def test_recordings_give_the_bits_of_python(name):
    flags = [*FLAGS[name], FLOAT32]
    with counting_calls(Tape.running) as calls:
        train_here([*flags, PYTHON], "python")
    assert not calls
    with counting_calls(Recording.play) as calls:
        train_here([*flags, PLAYED], "recorded")
    assert calls["play"] > 25
    assert list(execution("recorded").values())[:2] == ["recorded", "recorded"]
    assert_same_run("recorded", "python", tolerance=0)


# The other algorithms are in tests/engine/test_one_call.py, with more of their work recorded.
@pytest.mark.parametrize(
    "name",
    ["ppo-normalized", "ppo-kl", "ppo-multi-discrete", "sac", "sac-discrete", "td3-normalized"],
)
def test_native_code_gives_the_run_of_python_but_for_rounding(name):
    train_here([*FLAGS[name], PYTHON], "python")
    train_here(FLAGS[name], "native")
    assert execution("native") == {"acting": "native", "learning": "native", "reason": ""}
    assert_same_run("native", "python")


def test_a_scheduled_clipping_range_is_not_frozen_into_a_recording():
    schedule = "PPOLoss.importance_ratio_clipping=@LinearSchedule()"
    flags = gin_flags("ppo_cartpole.gin", *EPOCHS, schedule)
    train_here([*flags, PYTHON], "python")
    train_here(flags, "native")
    assert execution("native")["learning"] == "native"
    assert_same_run("native", "python")


class Moving(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - 0.1 * parameter.grad


class MovingSettings(Optimizer):
    def build(self, parameters):
        return Moving(parameters)


def test_an_optimizer_that_moves_the_parameters_is_not_recorded_past():
    ctor = partial(PPOAlgorithm, optimizer=MovingSettings())
    for folder, on in [("run", True), ("python", False)]:
        config = TrainerConfig(algorithm_ctor=ctor, num_iterations=4, record_steps=on, native=False)
        train(config, CARTPOLE, folder, device="cpu")
    assert "reads the memory of a parameter" in execution("run")["reason"]
    assert_same_run("run", "python", tolerance=0)


def test_gradients_outlive_a_minibatch_that_is_skipped(monkeypatch):
    norms = []

    def note(writer, _):
        gradients = [parameter.grad for parameter in writer._engine.algorithm.parameters()]
        norms.append(torch.nn.utils.get_total_norm(gradients).item())

    monkeypatch.setattr(RunWriter, "add_summary", note)
    settings = "summarize_grads_and_vars=True", "summary_interval=1"
    train_here([*FLAGS["ppo-kl"], *(f"--gin_param=TrainerConfig.{x}" for x in settings)], "run")
    assert norms == pytest.approx([0.5] * 5, rel=1e-4)


def test_a_discount_from_numpy_leaves_the_dtype_alone():
    ctor = partial(DqnAlgorithm, gamma=np.float64(0.9), n_step=2)
    train(TrainerConfig(algorithm_ctor=ctor, num_iterations=2), CARTPOLE, "run", device="cpu")
    assert metrics("run")[-1]["updates"] == 8


@pytest.mark.parametrize("scale", [0.01, 100])
def test_our_clipping_and_adam_step_give_the_bits_of_torchs(scale):
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(size)) for size in (5, 70, 3)]
    theirs = [torch.nn.Parameter(each.detach().clone()) for each in ours]
    options = {"lr": 0.1, "betas": (0.8, 0.9), "weight_decay": 0.1}
    group = ParameterGroup("", Adam(gradient_clipping=1.0, **options), ours)
    optimizers = Optimizers(torch.nn.ParameterList(ours), [group])
    their_adam = torch.optim.Adam(theirs, fused=True, eps=group.settings.eps, **options)
    for used in (2, 2, 3, 1, 3):
        for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            one.grad = scale * torch.randn_like(one) if index < used else None
            other.grad = one.grad.clone() if index < used else None
        optimizers.set_rates(progress=0, factors=[1])
        (result,) = optimizers.step(weight=None)
        assert result.norm == torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        their_adam.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["ac-gru-normalized", "ppo-lstm", "dqn", "sac-mixed-normalized-sequences", "breakout"]
)
def test_overlapping_the_halves_changes_nothing_but_rounding(name):
    small = "--gin_param=ATARI_CONV_LAYERS=[(2, 8, 8)]", "--gin_param=ATARI_FC_LAYERS=[8]"
    flags = [*FLAGS[name], *(small if name == "breakout" else ())]
    train_here(flags, "whole")
    train_here([*flags, OVERLAP], "halves")
    assert_same_run("halves", "whole")


def test_an_overlapped_run_resumes_without_the_overlap():
    flags = [*FLAGS["dqn"], "--gin_param=TrainerConfig.checkpoint_interval=10"]
    train_here([*flags, OVERLAP], "run")
    shutil.copytree("run", "unbroken")
    shutil.rmtree("run/checkpoints/000000013")
    train_here(flags, "run")
    assert_same_run("run", "unbroken")


@pytest.fixture
def graphs(monkeypatch):
    graphs = []

    def backend(graph, inputs):  # all of torch.compile but its code generator, which takes minutes
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    return graphs


@pytest.mark.parametrize("name", ["td3-normalized", "ppo-multi-discrete", "cartpole"])
def test_compiled_steps_give_the_same_run(name, graphs):
    train_here(FLAGS[name], "plain")
    with torch._dynamo.config.patch(error_on_recompile=name in RECORDED):
        train_here([*FLAGS[name], COMPILE], "compiled")
    assert len(graphs) >= 3
    assert_same_run("compiled", "plain")
    assert execution("compiled")["learning"] == "compiled"


@pytest.mark.parametrize(
    "param",
    [
        "TrainerConfig.summarize_noise_scale=True",
        "PPOLoss.importance_ratio_clipping=@LinearSchedule()",
    ],
)
def test_updates_are_compiled_with_the_noise_scale_and_with_schedules(param, graphs):
    flags = [
        *FLAGS["ppo-multi-discrete"],
        f"--gin_param={param}",
        "--gin_param=TrainerConfig.mini_batch_size=21",
        "--gin_param=TrainerConfig.exact_blocks=0",  # as with compile; blocks give another estimate
    ]
    train_here(flags, "plain")
    train_here([*flags, COMPILE], "compiled")
    assert any("backward" in graph.code for graph in graphs)
    assert_same_run("compiled", "plain")


def test_bfloat16_rounds_the_layers_and_keeps_float32_weights():
    flags = gin_flags("ppo_pendulum.gin", *EPOCHS, "TrainerConfig.dtype='float32'")
    train_here(flags, "full")
    train_here([*flags, "--gin_param=TrainerConfig.bfloat16=True"], "half")
    assert weights("half")["actor.body.dense.0.weight"].dtype == torch.float32
    full, half = (metrics(folder)[-1]["loss/value"] for folder in ("full", "half"))
    assert 1e-5 < abs(half / full - 1) < 0.05


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["TrainerConfig.bfloat16=True", "TrainerConfig.dtype='float64'"], "needs"),
        (["TrainerConfig.compile=True", "TrainerConfig.exact_blocks=2"], "cannot be exact"),
        (["create_environment.overlap=True", "TrainerConfig.exact_blocks=2"], "overlap"),
        (["create_environment.batched=True"], "env_load_fn"),
    ],
)
def test_options_that_do_not_go_together_are_refused(settings, cause, capsys):
    assert main([*gin_flags("ac_cartpole.gin", *settings), "--root_dir=run"]) == 2
    assert cause in capsys.readouterr().err
    assert not Path("run").exists()
