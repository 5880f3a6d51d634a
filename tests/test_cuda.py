"""What only a real GPU can show. The slow tests come last, since `make gpu` has a time limit."""

import logging
import shutil
import statistics
import warnings
from functools import partial
from pathlib import Path

import gin
import pytest
import torch
import torch.distributed as dist

from alf_ddp import activate_ddp
from alf_ddp.algorithms import ActorCriticAlgorithm, PPOAlgorithm, SacAlgorithm
from alf_ddp.distributed.processes.spawning import launch
from alf_ddp.environments import create_environment
from alf_ddp.networks import ActorDistributionNetwork
from alf_ddp.recording.backends.cuda_graphs import CaptureFailed, capture
from alf_ddp.recording.backends.torch_kernels import Call
from alf_ddp.train import main
from alf_ddp.training import Callback, TrainerConfig, train
from tests.adaptive.loops import adaptive_regression
from tests.commands import ROOT, assert_same_run, execution, gin_flags, metrics, train_here, weights
from tests.distributed.uses import USES, gradients, make_input, make_net, mean_of_separate_runs
from tests.toys import convolutional, pixels, toys, train_briefly
from tests.training.test_equivalence import FLAGS
from tests.training.test_resume import flags

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

NCCL = "cpu:gloo,cuda:nccl"


def train_on_a_card(settings, folder):
    gin.clear_config()
    assert main([*settings, f"--root_dir={folder}", "--device=cuda:0"]) == 0


@pytest.mark.parametrize(
    "name", ["cartpole", "ppo-normalized", "ppo-lstm", "dqn", "sac", "breakout"]
)
def test_cuda_graphs_give_the_run_of_the_cpu(name):
    train_here(FLAGS[name], "cpu")
    train_on_a_card(FLAGS[name], "card")
    assert_same_run("card", "cpu")
    assert execution("card")["acting"] == "cuda_graph", execution("card")


@pytest.mark.parametrize("more", ["exact_blocks=None", "exact_blocks=2"])
def test_cuda_graphs_of_the_robot_recipe_have_pythons_bits_also_through_a_resume(more):
    settings = gin_flags(
        "ppo_pendulum_tensors.gin",
        "PPOAlgorithm.adaptive_kl=0.01",
        "PPOLoss.value_clipping=0.2",
        *(f"TrainerConfig.{x}" for x in (more, "num_iterations=12", "checkpoint_interval=9")),
    )
    train_on_a_card([*settings, "--gin_param=TrainerConfig.record_steps=False"], "python")
    train_on_a_card(settings, "graphs")
    assert execution("graphs") == {"acting": "cuda_graph", "learning": "cuda_graph", "reason": ""}
    assert_same_run("graphs", "python", weights_tolerance=0)
    shutil.rmtree("graphs/checkpoints/000000012")
    train_on_a_card(settings, "graphs")
    assert_same_run("graphs", "python", weights_tolerance=0)


def test_the_drones_learn_on_a_card():
    train_on_a_card(
        gin_flags(ROOT / "examples/drones.gin", "TrainerConfig.num_iterations=50"), "run"
    )
    assert execution("run") == {"acting": "cuda_graph", "learning": "cuda_graph", "reason": ""}
    assert metrics("run")[-1]["average_return"] > 55


def test_a_kernel_that_waits_cannot_be_captured_and_leaves_cuda_usable():
    values = torch.ones(2, device="cuda")
    with pytest.raises(CaptureFailed, match="synchroniz"):
        capture([Call(values.tolist, needs_host=False)])
    capture([Call(partial(values.add_, 1), needs_host=False)])()
    assert (values + 0 * torch.rand_like(values)).tolist() == [3, 3]


def test_a_graph_with_products_outlives_the_others():
    ones, outs = torch.ones(64, 4096, device="cuda"), torch.zeros(2, 64, 64, device="cuda")
    kept, dropped = (capture([Call(partial(torch.mm, ones, ones.T, out=x), False)]) for x in outs)
    del dropped
    torch.cuda.empty_cache()
    outs.zero_()
    kept()
    assert outs[0].unique().tolist() == [4096]


@pytest.mark.parametrize("name", ["mappo", "groups", "turns ac", "turns dqn against a pool"])
def test_games_on_a_card_give_the_run_of_the_cpu(name):
    pytest.importorskip("pettingzoo")
    from tests.agents.test_same_run import CASES, run

    ctor, recipe, settings = CASES[name]
    settings = settings | {"dtype": "float64", "exact_blocks": 0}
    run(ctor, recipe, settings, "cpu")
    run(ctor, recipe, settings, "card", device="cuda:0")
    assert_same_run("card", "cpu")
    assert execution("card")["learning"] == "cuda_graph", execution("card")


def train_cartpole(folder, **placement):
    config = TrainerConfig(algorithm_ctor=ActorCriticAlgorithm, num_iterations=20, dtype="float64")
    train(config, create_environment("CartPole-v1", 5), folder, **placement)


def use_the_decorator():
    rank, seen = dist.get_rank(), {}
    for name, function in USES.items():
        net = make_net(seed=rank).cuda()
        activate_ddp(net, rank)
        function(net, make_input(rank).cuda(), rank)
        seen[name] = gradients(net)
    return seen


@pytest.mark.parametrize(("workers", "backend"), [(1, NCCL), (2, "gloo")])
def test_decorator_on_one_card_gives_the_gradients_of_one_process(workers, backend):
    expected = {name: mean_of_separate_runs(function, workers) for name, function in USES.items()}
    for seen in launch(use_the_decorator, workers, backend):
        torch.testing.assert_close(seen, expected, rtol=0, atol=1e-9)


def test_ddp_on_nccl_with_one_worker_equals_no_ddp():
    train_cartpole("plain", device="cuda:0")
    launch(partial(train_cartpole, "nccl", device="cuda:0"), 1, NCCL)
    assert_same_run("nccl", "plain")


def test_two_gloo_workers_on_one_card_equal_one():
    train_cartpole("one", device="cuda:0")
    train_cartpole("two", device="cuda:0,0", num_workers=2)
    assert_same_run("two", "one")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_cards_on_nccl_equal_one():
    train_cartpole("one", device="cuda")
    train_cartpole("two", device="cuda", num_workers=2)
    assert_same_run("two", "one")


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("ppo-lstm", "cuda:0,0"),
        ("dqn", "cuda:0,0"),
        ("td3-normalized", "cuda:0,0"),
        ("sac", "cuda"),
    ],
)
def test_a_partitioned_run_on_cards_resumes_on_the_cpu_as_one_that_never_left_it(name, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA GPUs")
    settings = flags(name, "partition_optimizer=True", "num_checkpoints=9")
    train_here(settings, "cpu")
    assert main([*settings, "--root_dir=cards", f"--device={device}", "--num_workers=2"]) == 0
    assert_same_run("cards", "cpu")
    shutil.rmtree("cards/checkpoints/000000013")
    train_here(settings, "cards")
    assert_same_run("cards", "cpu")


@pytest.mark.parametrize(
    ("name", "device"), [("ppo-lstm", "cuda:0,0"), ("sac", "cuda:0,0"), ("sac", "cuda")]
)
def test_exact_mode_gives_the_same_bits_on_cards(name, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA GPUs")
    settings = flags(name, "dtype='float32'", "exact_blocks=4")
    if name == "sac":  # large enough for the gradients to travel in slices
        settings.append("--gin_param=CriticNetwork.fc_layer_params=(256, 256)")
    assert main([*settings, "--root_dir=one", "--device=cuda:0"]) == 0
    assert main([*settings, "--root_dir=two", f"--device={device}", "--num_workers=2"]) == 0
    assert_same_run("two", "one", weights_tolerance=0)


@pytest.mark.parametrize("partition", [False, True])
def test_a_users_loop_on_one_card_equals_that_on_the_cpu(partition):
    data = {"local_bsz_bounds": (1, 2)}
    loop = partial(adaptive_regression, root_dir=None, data=data, partition_optimizer=partition)
    on_card, _ = launch(partial(loop, device="cuda:0,0"), 2)
    torch.testing.assert_close(on_card, launch(loop, 1)[0], rtol=0, atol=1e-9, check_device=False)


@pytest.mark.parametrize("name", ["cartpole", "ppo-lstm", "dqn", "sac", "breakout"])
@pytest.mark.parametrize(
    "option", ["TrainerConfig.record_steps=False", "create_environment.overlap=True"]
)
def test_other_ways_to_run_on_a_card_give_the_run_of_the_cpu(name, option):
    train_here(FLAGS[name], "cpu")
    train_on_a_card([*FLAGS[name], f"--gin_param={option}"], "card")
    assert_same_run("card", "cpu")


@pytest.mark.parametrize("kind", [ActorCriticAlgorithm, PPOAlgorithm, SacAlgorithm])
def test_a_step_waits_for_the_card_only_to_fetch_its_actions(kind, monkeypatch):
    monkeypatch.setattr(logging, "captureWarnings", lambda capture: None)

    class Counting(Callback):
        def on_iteration(self, run):
            waits.append(sum("synchroniz" in str(warning.message) for warning in caught))
            caught.clear()

    waits, settings = [], {"unroll_length": 20, "num_iterations": 30, "callbacks": [Counting()]}
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            config = TrainerConfig(algorithm_ctor=kind, **settings)
            train(config, create_environment("Pendulum-v1", 4), "run", device="cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    # It also checks its updates, and bootstraps. The median leaves out reports and rarer checks.
    assert 20 <= statistics.median(waits) <= 22


@pytest.mark.parametrize("option", ["bfloat16=False", "bfloat16=True"])
def test_the_batched_example_learns_on_a_card(option):
    example = ROOT / "examples/batched_environment.gin"
    train_on_a_card([*gin_flags(example, f"TrainerConfig.{option}"), "--profile"], "run")
    assert metrics("run")[-1]["info/success"] > 0.9
    assert '"kernel"' in Path("run/profile/worker-0.json").read_text()


def test_float32_convolutions_are_recorded_repeat_their_bits_and_are_near_the_cpus():
    run = partial(
        train_briefly, toys(pixels(4, 20, 20)), ctor=convolutional(), record_steps=True, tf32=False
    )
    run("cpu")
    for folder in ("first", "second"):
        run(folder, flags={"device": "cuda"})
    assert_same_run("second", "first", tolerance=0)
    assert execution("first")["learning"] == "cuda_graph"
    torch.testing.assert_close(weights("first"), weights("cpu"), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["dqn", "ppo-lstm"])
def test_compiled_steps_on_a_card_give_the_run_of_the_cpu(name):
    torch.compiler.reset()
    train_here(FLAGS[name], "cpu")
    train_on_a_card([*FLAGS[name], "--gin_param=TrainerConfig.compile=True"], "card")
    assert_same_run("card", "cpu")


def test_a_gru_compiles():
    actor = partial(ActorDistributionNetwork, gru_hidden_size=8)
    ctor = partial(PPOAlgorithm, actor_network_ctor=actor)
    train_briefly(toys(), ctor=ctor, flags={"device": "cuda"}, record_steps=True, compile=True)
    assert execution("run")["learning"] == "compiled"
