"""CUDA graphs, and what an iteration asks of the host, on the simulated device."""

import math
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn

from alf_ddp import TrainingError
from alf_ddp.algorithms import Adam, LinearSchedule, PPOAlgorithm, SacAlgorithm
from alf_ddp.engine import execution as engines_execution
from alf_ddp.environments import TensorPendulum, create_environment
from alf_ddp.networks import ActorDistributionNetwork, ValueNetwork
from alf_ddp.recording.stage import Stage, StageOptions
from alf_ddp.training import Callback, TrainerConfig, train, trainer
from examples.drones import Drones
from tests.commands import execution
from tests.simulated_device import COUNTS, DEVICE, Graph, simulated_device
from tests.toys import toys
from tests.training.test_exact import assert_same_bits
from tests.training.test_resume import kill
from tests.workers import in_workers, outcomes

GRAPHS = {"acting": "cuda_graph", "learning": "cuda_graph", "reason": ""}
SMALL = {"fc_layer_params": (8,), "activation": "elu"}
RECIPE = partial(
    PPOAlgorithm,
    actor_network_ctor=partial(ActorDistributionNetwork, **SMALL),
    value_network_ctor=partial(ValueNetwork, **SMALL),
    adaptive_kl=0.01,
    optimizer=Adam(lr=LinearSchedule(1e-2, 1e-3), gradient_clipping=1.0),
)
PENDULUM = create_environment("Pendulum-v1", 4, env_kwargs={"max_episode_steps": 5})


def on_device(folder, ctor=RECIPE, recipe=PENDULUM, **settings):
    settings = {"unroll_length": 4, "num_iterations": 4, "num_updates_per_train_iter": 2} | settings
    # The stages that only a long run records are then graphs too.
    with simulated_device() as device, patch.object(engines_execution, "_FIRST_MINOR_UPDATE", 2):
        config = TrainerConfig(algorithm_ctor=ctor, **settings)
        train(config, recipe, folder, device="cuda", threads_per_worker=1)
    return device


@pytest.mark.parametrize("ctor", [RECIPE, SacAlgorithm], ids=["ppo", "sac"])
def test_graphs_are_the_default_and_change_no_bit(ctor):
    assert not on_device("python", ctor, record_steps=False).launches["graph"]
    assert not on_device("recorded", ctor, cuda_graphs=False).launches["graph"]
    assert on_device("graphs", ctor).launches["graph"] > 16 + 2 * 8
    assert execution("graphs") == GRAPHS
    assert_same_bits("graphs", "python")
    assert_same_bits("recorded", "python")


def test_exact_mode_keeps_its_bits_through_a_kill_with_sums_over_workers_between_graphs():
    run = partial(on_device, exact_blocks=2, checkpoint_interval=1, normalize_observations=True)
    run("alone")
    kill(partial(run, "run"), 1, iteration=3)
    in_workers(lambda: bool(run("run")), 2)
    assert execution("run") == GRAPHS
    assert_same_bits("run", "alone")


def test_a_capture_that_fails_leaves_the_recording_and_says_why(monkeypatch):
    def refuse(graph, capture_error_mode):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nframe #0")

    on_device("graphs")
    monkeypatch.setattr(Graph, "capture_begin", refuse)
    on_device("run")
    assert execution("run")["learning"] == "recorded"
    assert "cannot be a CUDA graph (" in execution("run")["reason"]
    assert "when stream is capturing)" in execution("run")["reason"]
    assert_same_bits("run", "graphs")


def test_a_graph_that_gives_other_results_than_python_is_never_used(monkeypatch):
    def without_its_first_kernel(graph):
        graph.calls = graph.calls[1:]
        replay(graph)

    on_device("graphs")
    replay = Graph.replay
    monkeypatch.setattr(Graph, "replay", without_its_first_kernel)
    on_device("run")
    assert execution("run")["acting"] == "recorded"
    assert "gave a wrong result as a CUDA graph" in execution("run")["reason"]
    assert_same_bits("run", "graphs")


def stage_of(function):
    return Stage("test", function, nn.Module(), StageOptions(backend="cuda_graph"))


def test_a_number_on_the_host_is_read_anew_between_two_graphs():
    with simulated_device() as device:
        scale, values = torch.tensor(2.0), torch.ones(2, device=DEVICE)
        stage = stage_of(lambda x: (x.neg() * scale).abs())
        for _ in range(3):  # past its first checks
            stage(values)
        scale.fill_(5)
        device.launches.clear()
        assert stage(values).tolist() == [5, 5]
        assert (device.launches["graph"], device.launches["mul"]) == (2, 1)


def test_a_division_by_a_number_is_played_as_the_device_rounds_it():
    with simulated_device():
        stage = stage_of(lambda x: x / 0.3)
        values = torch.linspace(1, 2, 99).to(DEVICE)
        assert stage(values).tolist() == (values / 0.3).tolist()
        assert stage.describe() == ("cuda_graph", [])


class Counting(Callback):
    """Counts what one late iteration asks of the device."""

    def on_iteration(self, run):
        counters = {name: getattr(COUNTS, name) for name in ("waits", "copies", "launches")}
        if run.iteration == 11:
            self.counts = {name: counter.total() for name, counter in counters.items()}
        for counter in counters.values():
            counter.clear()


DRONES = create_environment(None, 4, Drones, {"max_episode_length": 3}, batched=True)
TENSORS = create_environment(None, 4, TensorPendulum, {"max_episode_steps": 3}, batched=True)


# An iteration has 3 steps and 2 updates. A step sends its noise, and an update its rows, the run's
# progress and the learning rate. Most of the launches beside `Drones` are its own.
@pytest.mark.parametrize(
    ("recipe", "waits", "copies", "launches"),
    [(TENSORS, 1, 9, 150), (DRONES, 1, 9, 500), (PENDULUM, 3 + 2, 3 + 9, 120)],
    ids=["recordable", "simulator", "gymnasium"],
)
def test_the_waits_copies_and_launches_of_an_iteration_do_not_grow(
    recipe, waits, copies, launches, monkeypatch
):
    monkeypatch.setattr(trainer, "_REPORT_SECONDS", math.inf)  # a report fetches the metrics
    on_device(
        "run",
        recipe=recipe,
        unroll_length=3,
        num_iterations=12,
        normalize_observations=True,
        normalize_rewards=True,
        callbacks=[counting := Counting()],
    )
    assert execution("run") == GRAPHS
    assert counting.counts["waits"] == waits
    assert counting.counts["copies"] <= copies
    assert counting.counts["launches"] <= launches


def test_an_observation_that_overflows_the_normalizer_stops_the_run_with_the_cpus_message():
    recipe = toys(reward=lambda reward, step: 1e200)
    with pytest.raises(
        TrainingError, match="iteration 1, an observation or a reward is not finite"
    ):
        on_device("run", recipe=recipe, normalize_rewards=True, dtype="float64")


class SpoiledOnOneWorker(SacAlgorithm):
    def calc_loss(self, experience):
        info = super().calc_loss(experience)
        is_spoiled = self.num_updates == 2 and torch.distributed.get_rank() == 1
        return info._replace(loss=info.loss * (torch.nan if is_spoiled else 1))

    def calc_priority(self, experience, loss_info):
        return loss_info.loss


def test_with_priorities_both_workers_name_the_loss_that_is_not_finite():
    run = partial(on_device, "run", SpoiledOnOneWorker, priority_replay=True, mini_batch_size=16)
    for error in outcomes(run, 2, timeout=20):
        assert isinstance(error, TrainingError)
        assert "In iteration 2, the loss is not finite" in str(error)
