"""Training with real values on a second device, whose tensors do not mix with the CPU's."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gin
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from alf_ddp import TrainingError, load_policy
from alf_ddp.algorithms import SGD, Adam, PPOAlgorithm, SacAlgorithm
from alf_ddp.environments import create_environment
from alf_ddp.train import main
from alf_ddp.training import TrainerConfig, train, trainer
from tests.commands import ROOT, assert_same_run, counting_calls, gin_flags, metrics
from tests.simulated_device import DEVICE, simulated_device
from tests.training.test_equivalence import EPOCHS, FLAGS, Masked
from tests.workers import in_workers


@pytest.fixture
def device():
    with simulated_device() as counts:
        yield counts


def there(*values):
    return torch.tensor(values, device=DEVICE)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(2),
        lambda x: x * torch.ones(1),
        lambda x: x @ torch.ones(2),
        lambda x: torch.stack([x[0], torch.tensor(1.0)]),
        lambda x: torch.tensor(1.0).add_(x[0]),
        lambda x: torch.neg(x, out=torch.ones(2)),
        lambda x: torch.ones(2)[x.long() * 0],
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: x.index_put_((torch.tensor([0, 1]),), torch.ones(2)),
    ],
)
def test_mixing_the_device_with_the_cpu_raises(mix, device):
    with pytest.raises(RuntimeError, match="same device"):
        mix(there(1.0, 2.0))


@pytest.mark.parametrize("convert", [lambda x: x.numpy(), np.asarray])
def test_numpy_cannot_read_the_device(convert, device):
    with pytest.raises(TypeError, match="numpy"):
        convert(there(1.0))


def test_scalars_indices_and_copies_cross_over_without_a_wait(device):
    x = there(1.0, 2.0, 3.0) * torch.tensor(2.0) + torch.arange(3, device=DEVICE)
    x = x * x.new_tensor([1, 1, 2])
    x[:1] = torch.tensor([4.0])
    x[1] = 7
    x = x[torch.tensor([2, 1, 0])][[0, 1, 2]].unsqueeze_(0)
    assert not device.waits
    assert (x.device, x.shape, x.tolist()) == (DEVICE, (1, 3), [[16, 7, 4]])


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[0].item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.numpy(force=True),
        lambda x: torch.ones(2).copy_(x),
        lambda x: torch.equal(x, x),
        lambda x: x.nonzero(),
        lambda x: x[x > 1],
        lambda x: x.unique(),
    ],
)
def test_each_wait_for_the_device_is_counted(read, device):
    read(there(1.0, 2.0))
    assert device.waits.total() == 1


def test_views_share_their_memory_and_transfers_do_not(device):
    host = torch.zeros(2, 2)
    x = host.to(DEVICE)
    x.t()[0].add_(1)
    x.cpu().add_(1)
    assert (x.tolist(), host.sum()) == ([[1, 0], [1, 0]], 0)
    storages = [each.untyped_storage()._cdata for each in (x, x[1], x.detach(), x.clone())]
    assert storages[0] == storages[1] == storages[2] != storages[3]


def test_parameters_stay_the_same_objects_and_move_only_when_rebound(device):
    layer = nn.Linear(2, 1)
    weight = layer.weight
    assert layer.to(DEVICE).weight is weight
    assert weight.device == DEVICE
    address, before = weight.data_ptr(), weight.detach().cpu()
    layer(there(1.0, -1.0)).backward()
    torch.optim.Adam(layer.parameters(), lr=0.5, fused=True).step()
    torch.testing.assert_close(weight.cpu(), before - torch.tensor([0.5, -0.5]))
    assert weight.data_ptr() == address
    weight.data = torch.ones_like(weight)
    assert weight.data_ptr() != address
    assert weight.tolist() == [[1, 1]]


def test_the_device_works_in_other_threads_and_without_dispatch_modes(device):
    def add():
        with _disable_current_modes():
            return (torch.ones(1).to(DEVICE) + there(2.0)).item()

    with ThreadPoolExecutor(1) as pool:
        assert add() == pool.submit(add).result() == 3


def test_nothing_of_the_simulation_outlasts_it():
    with simulated_device():
        pass
    assert torch.ones(1).to(DEVICE).is_meta
    assert main([*flags("dqn"), "--root_dir=run", "--device=cuda:99"]) != 0


def flags(name, *params, **settings):
    params += tuple(f"TrainerConfig.{key}={value!r}" for key, value in settings.items())
    return [*FLAGS[name], *(f"--gin_param={param}" for param in params)]


def command(arguments, folder, device):
    gin.clear_config()
    placement = f"--root_dir={folder}", f"--device={device}", "--threads_per_worker=1"
    assert main([*arguments, *placement]) == 0
    gin.clear_config()


def on_device(run, folder):
    with simulated_device() as device:
        run(folder, "cuda")
    # Mixing raises, so the weights were where these products were taken.
    assert sum(device.kernels[name] for name in ("mm", "addmm", "bmm", "baddbmm")) > 0
    assert metrics(folder)[-1]["updates"] > 0


def assert_same_on_both(run):
    run("cpu", "cpu")
    on_device(run, "device")
    assert_same_run("device", "cpu")


SHORT_EPISODES = "create_environment.env_kwargs={'max_episode_steps': 7}"
SCHEDULE = "PPOLoss.importance_ratio_clipping=@LinearSchedule()"
# Short, since each kernel on the device goes through Python. Episodes still end, and are cut.
short = partial(flags, num_updates_per_train_iter=1, evaluate=False)
ac = partial(flags, "ac-gru-normalized", SHORT_EPISODES, num_iterations=2)
ppo = partial(short, "ppo-normalized", SHORT_EPISODES, num_iterations=2, mini_batch_size=22)
lstm = partial(short, "ppo-lstm", SHORT_EPISODES, num_iterations=2)
dqn = partial(short, "dqn", SHORT_EPISODES, num_iterations=5)
sac = partial(short, "sac", SHORT_EPISODES, num_iterations=5)
td3 = partial(short, "td3-normalized", SHORT_EPISODES, num_iterations=6)
nested = partial(short, "sac-mixed-normalized-sequences", SHORT_EPISODES, num_iterations=5)
RUNS = {
    "ppo-evaluated": ppo(evaluate=True, num_updates_per_train_iter=2),
    "ppo-target-kl": short("ppo-kl", SHORT_EPISODES, num_iterations=2),
    "dqn": dqn(evaluate=True, num_updates_per_train_iter=2),
    "breakout": flags(
        "breakout",
        "ATARI_CONV_LAYERS=[(2, 8, 8)]",
        "ATARI_FC_LAYERS=[8]",
        "create_environment.num_parallel_environments=1",
        SHORT_EPISODES,
        num_iterations=2,
    ),
    "unrecorded-ppo": ppo(record_steps=False),
    "unrecorded-sac": sac(record_steps=False),
    "overlap": td3("create_environment.overlap=True"),
    "noise-scale-ac": ac(summarize_noise_scale=True),
    "noise-scale-dqn": dqn(summarize_noise_scale=True, exact_blocks=0),
    "partitioned": sac(partition_optimizer=True),
    "exact-ppo": ppo(exact_blocks=2),
    "exact-dqn": dqn(exact_blocks=2),
    "scheduled-clipping": ppo(SCHEDULE),
    "recordable-environment": gin_flags(
        "ppo_pendulum_tensors.gin",
        *EPOCHS,
        SHORT_EPISODES,
        "TrainerConfig.num_iterations=2",
        "TrainerConfig.mini_batch_size=21",
        "TrainerConfig.native=False",  # the task computes in float32, which native code rounds
    ),
    "batched": gin_flags(
        ROOT / "examples/batched_environment.gin",
        "batched_environment.Pucks.steps=5",
        "create_environment.num_parallel_environments=4",
        "TrainerConfig.dtype='float64'",
        "TrainerConfig.unroll_length=4",
        "TrainerConfig.mini_batch_size=16",
        "TrainerConfig.num_iterations=3",
    ),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_on_the_device_equals_that_on_the_cpu(name):
    assert_same_on_both(partial(command, RUNS[name]))
    if name == "ppo-target-kl":
        assert metrics("device")[-1]["updates"] < 2 * 21


@pytest.mark.parametrize(
    ("settings", "base", "updates"), [(ac, 7 * 4, 2), (ppo, 22, 4)], ids=["ac", "ppo"]
)
def test_updates_of_several_unrolls_equal_those_on_the_cpu(settings, base, updates):
    choices = [
        {"step": step, "batch_size": base * unrolls, "base": base, "noise_scale": 2 * base}
        for step, unrolls in [(0, 1), (1, 2)]
    ]
    Path("sizes.json").write_text(json.dumps({"format_version": 1, "choices": choices}))
    growth = settings(num_iterations=3, max_unrolls_per_update=2, batch_sizes_from="sizes.json")
    assert_same_on_both(partial(command, growth))
    assert metrics("device")[-1]["updates"] == updates  # for rounds of 1 and 2 unrolls


def test_adams_step_on_the_device_differs_from_the_cpus_only_in_the_last_bits():
    command(sac(native=False, exact_blocks=0), "at_once", "cpu")
    on_device(partial(command, sac()), "later")
    assert_same_run("later", "at_once", tolerance=1e-14)


def test_a_masked_loss_gives_the_run_of_the_cpu():
    def run(folder, device):
        config = TrainerConfig(algorithm_ctor=Masked, num_iterations=3, dtype="float64")
        recipe = create_environment("Pendulum-v1", 3, env_kwargs={"max_episode_steps": 7})
        train(config, recipe, folder, device=device, threads_per_worker=1)

    assert_same_on_both(run)


def test_two_workers_on_devices_give_the_run_of_one_on_the_cpu():
    command(ppo(), "cpu", "cpu")
    in_workers(partial(on_device, partial(command, ppo()), "device"), 2)
    assert_same_run("device", "cpu")


def test_a_policy_from_the_device_plays_on_the_cpu():
    on_device(partial(command, ppo(num_iterations=1, evaluate=True, num_eval_episodes=2)), "run")
    evaluated = metrics("run")[-1]["eval/average_return"]
    assert np.mean(load_policy("run").evaluate(2).returns) == pytest.approx(evaluated, abs=1e-9)


@pytest.mark.parametrize(
    "arguments",
    [
        ac(checkpoint_interval=1, evaluate=True, num_eval_episodes=2),
        lstm(checkpoint_interval=1, evaluate=True, num_eval_episodes=2),
        dqn(checkpoint_interval=4, evaluate=True, num_eval_episodes=2),
        nested(checkpoint_interval=4, evaluate=True, num_eval_episodes=2),
        td3(checkpoint_interval=4, evaluate=True, num_eval_episodes=2),
    ],
    ids=["ac-gru", "ppo-lstm", "dqn", "sac-nested", "td3"],
)
def test_each_algorithm_evaluates_resumes_on_the_other_side_and_exports(arguments):
    run = partial(command, arguments)
    run("cpu", "cpu")
    on_device(run, "device")
    assert_same_run("device", "cpu")
    for source, resume in [
        ("device", partial(run, device="cpu")),
        ("cpu", partial(on_device, run)),
    ]:
        folder = shutil.copytree(source, Path(f"from-{source}"))
        shutil.rmtree(max(folder.glob("checkpoints/[0-9]*")))  # as if it had not come that far
        resume(folder)
        _, second = json.loads((folder / "run.json").read_text())["starts"]
        assert 0 < second["iteration"] < metrics(folder)[-1]["iteration"]
        assert_same_run(folder, "cpu")
    assert "output action" in load_policy("device").export("policy.onnx")


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (PPOAlgorithm, ppo(unroll_length=20, mini_batch_size=7)),
        (SacAlgorithm, sac(unroll_length=8, num_updates_per_train_iter=8, initial_collect_steps=0)),
    ],
    ids=["ppo", "sac"],
)
def test_most_steps_and_updates_on_the_device_are_played_from_recordings(kind, arguments):
    command(arguments, "cpu", "cpu")
    with counting_calls(kind.rollout_step, kind.calc_loss) as calls:
        on_device(partial(command, arguments), "run")
    assert metrics("run")[-1]["updates"] >= 40
    assert 0 < calls["rollout_step"] < 20  # of 40 steps
    assert 0 < calls["calc_loss"] < 20
    assert_same_run("run", "cpu")


@pytest.mark.parametrize("kind", [PPOAlgorithm, SacAlgorithm])
def test_a_recorded_step_waits_for_the_device_only_to_fetch_its_actions(kind, monkeypatch):
    monkeypatch.setattr(trainer, "_REPORT_SECONDS", math.inf)  # a report takes the sums

    def waits(iterations):
        settings = {"unroll_length": 10, "num_updates_per_train_iter": 1, "summary_interval": 99}
        config = TrainerConfig(algorithm_ctor=kind, num_iterations=iterations, **settings)
        with simulated_device() as device:
            train(config, create_environment("Pendulum-v1", 2), str(iterations), device="cuda")
        return device.waits.total()

    # Each iteration also checks its updates, and bootstraps.
    assert 10 <= (waits(13) - waits(3)) / 10 < 13


class Spoiled(PPOAlgorithm):
    """Its sixth loss, the second of an iteration's four, is not finite."""

    def calc_loss(self, experience):
        info = super().calc_loss(experience)
        if self.num_updates == 5:
            Spoiled.seen = self, [p.detach().cpu() for p in self.parameters()]
        extra = info.loss * (torch.nan if self.num_updates == 5 else 0)
        return info._replace(loss=info.loss + extra, extra={"bonus": extra})


# Adam skips its steps by a flag on the device, and with any other the host waits to know.
@pytest.mark.parametrize("optimizer", [Adam(gradient_clipping=1.0), SGD()], ids=["adam", "sgd"])
def test_a_loss_that_is_not_finite_stops_the_run_and_spares_the_weights(optimizer, device):
    config = TrainerConfig(algorithm_ctor=partial(Spoiled, optimizer=optimizer), num_iterations=3)
    recipe = create_environment("CartPole-v1", 2)
    with pytest.raises(TrainingError, match=r"iteration 2, the loss \(loss/bonus\) is not finite"):
        train(config, recipe, "run", device="cuda", threads_per_worker=1)
    algorithm, before = Spoiled.seen
    assert algorithm.num_updates == (8 if isinstance(optimizer, Adam) else 5)
    assert {p.device for p in algorithm.parameters()} == {DEVICE}
    torch.testing.assert_close([p.cpu() for p in algorithm.parameters()], before, rtol=0, atol=0)
