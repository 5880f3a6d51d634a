"""Masks, priorities, hindsight, memory and demonstrations: alone, and together in every pair.

Each run is the same on 1 and 3 workers, has the same bits through kills, and can be exported.
"""

import itertools
import re
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from alf_ddp import load_policy, train
from tests.commands import assert_same_run, execution, gin_flags, metrics, train_here
from tests.hard_tasks import Ring, record
from tests.training.test_exact import assert_same_bits
from tests.training.test_resume import kill, starts
from tests.training.test_simulated_device import assert_same_on_both, command
from tests.workers import in_workers

BASE = """
create_environment.env_name = 'tests.hard_tasks:Ring-v0'
create_environment.num_parallel_environments = 5
create_environment.reward_scale = 0.5
TrainerConfig.normalize_observations = True
TrainerConfig.unroll_length = 2
TrainerConfig.num_iterations = 10
TrainerConfig.summary_interval = 2
TrainerConfig.checkpoint_interval = 3
TrainerConfig.mini_batch_size = 4
TrainerConfig.num_updates_per_train_iter = 2
"""
REPLAY = "TrainerConfig.replay_buffer_length=60", "TrainerConfig.initial_collect_steps=20"
BOX = "create_environment.env_kwargs={'actions': 'box'}"
ALGORITHMS = {
    "ppo": (
        "TrainerConfig.algorithm_ctor=@PPOAlgorithm",
        "PPOAlgorithm.encoder_ctor=@EncodingNetwork",
        "create_environment.env_kwargs={'actions': 'multi', 'mask': 'key'}",
        "TrainerConfig.mini_batch_size=10",
    ),
    "dqn": ("TrainerConfig.algorithm_ctor=@DqnAlgorithm", "DqnAlgorithm.n_step=2", *REPLAY),
    "sac": ("TrainerConfig.algorithm_ctor=@SacAlgorithm", BOX, *REPLAY),
    "sac_discrete": ("TrainerConfig.algorithm_ctor=@SacAlgorithm", *REPLAY),
    "td3": ("TrainerConfig.algorithm_ctor=@Td3Algorithm", BOX, *REPLAY),
}
NETWORKS = {"ppo": ["Encoding"], "dqn": ["Q"], "sac_discrete": ["ActorDistribution", "Q"]}
NETWORKS["sac"] = NETWORKS["td3"] = ["ActorDistribution", "Critic"]
FEATURES = {
    "masks": ["create_environment.action_mask=True"],
    "priorities": [
        "TrainerConfig.priority_replay=True",
        "TrainerConfig.priority_replay_beta=@LinearSchedule()",
        "LinearSchedule.start=0.4",
    ],
    "hindsight": ["TrainerConfig.her_proportion=0.7"],
    "memory": [
        "TrainerConfig.mini_batch_length=2",
        "TrainerConfig.burn_in_length=1",
    ],
    "demonstrations": [],
}
RUNS = [
    *("ppo masks", "dqn priorities", "sac hindsight", "td3 memory", "sac demonstrations"),
    "sac_discrete masks memory",
    "td3 priorities hindsight",
    f"dqn {' '.join(FEATURES)}",
]
NATIVE = RUNS[:2] + RUNS[-1:]  # recording takes longer than these runs, for each size of a share
EXACT = "TrainerConfig.exact_blocks=3"
FLOAT64 = "TrainerConfig.dtype='float64'"


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    root, data = tmp_path_factory.mktemp("inputs"), {}
    (root / "base.gin").write_text(BASE)
    with pytest.MonkeyPatch.context() as patch:
        for actions in ("discrete", "box"):
            data[actions], _ = record(patch, root / actions, actions=actions)

    def flags(name, *more):
        algorithm, *features = name.split()
        params = [*ALGORITHMS[algorithm], *itertools.chain(*map(FEATURES.get, features))]
        for network in NETWORKS[algorithm]:
            params.append(f"{network}Network.fc_layer_params=(8,)")
            if "memory" in features:
                params.append(
                    f"{network}Network.{'lstm' if network == 'Q' else 'gru'}_hidden_size=3"
                )
        if name not in NATIVE:
            params.append("TrainerConfig.record_steps=False")
        if "demonstrations" in features:
            folder = data["box" if BOX in params else "discrete"]
            params.append(f"TrainerConfig.demonstrations={str(folder)!r}")
        return gin_flags(root / "base.gin", *params, *more)

    return flags


@pytest.fixture(scope="module")
def runs(tmp_path_factory, flags):
    root = tmp_path_factory.mktemp("runs")

    def train_all(kind, *params):
        for name in RUNS:
            train_here(flags(name, *params), root / f"{name} {kind}")

    train_all("alone", FLOAT64)
    in_workers(partial(train_all, "shared", FLOAT64), 3)
    return root


@pytest.mark.parametrize("name", RUNS)
def test_three_workers_give_the_run_of_one(runs, name):
    assert_same_run(runs / f"{name} shared", runs / f"{name} alone")
    assert (execution(runs / f"{name} shared")["learning"] == "native") == (name in NATIVE)
    last = metrics(runs / f"{name} shared")[-1]
    assert last["updates"] >= 18
    assert ("info/is_success" in last) == ("hindsight" in name)
    assert (last.get("priority/spread", 0) > 1) == ("priorities" in name)


@pytest.mark.parametrize("name", [RUNS[0], *RUNS[-4:]])  # which have every feature among them
def test_in_exact_mode_a_run_killed_on_three_workers_has_the_bits_of_one(flags, name):
    run = partial(train_here, flags(name, EXACT))
    run("alone")
    kill(partial(run, "run"), 3, iteration=8)
    run("run")
    assert starts("run") == [(3, 0), (1, 6)]
    assert_same_bits("run", "alone")


def test_subprocesses_and_overlap_give_the_same_run(runs, flags):
    more = "create_environment.slots_per_process=2", "create_environment.overlap=True"
    train_here(flags(RUNS[-1], FLOAT64, *more), "run")
    assert_same_run("run", runs / f"{RUNS[-1]} alone")


def test_a_device_gives_the_run_of_the_cpu(flags):
    assert_same_on_both(
        partial(command, flags(RUNS[-1], FLOAT64, "TrainerConfig.num_iterations=2"))
    )


def test_a_resume_may_turn_priorities_on_and_shrink_replay(flags):
    for iterations, params in enumerate(
        [
            [],
            FEATURES["priorities"],
            [*FEATURES["priorities"], "TrainerConfig.replay_buffer_length=30"],
        ],
        1,
    ):
        run = flags("dqn hindsight", f"TrainerConfig.num_iterations={4 * iterations}", *params)
        train_here([*run, "--allow_config_change"], "run")
    assert metrics("run")[-1]["priority/spread"] > 1


@pytest.mark.parametrize("name", ["ppo masks", "td3 memory", RUNS[-1]])
def test_the_exported_policy_acts_as_the_loaded_one(runs, name):
    policy = load_policy(runs / f"{name} alone")
    policy.export("policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    env = Ring(
        **{"ppo": {"actions": "multi", "mask": "key"}, "td3": {"actions": "box"}, "dqn": {}}[
            name[:3]
        ]
    )
    names = [each.name for each in session.get_inputs() if each.name.startswith("state")]
    state, leaves = None, torch.utils._pytree.tree_leaves(policy.initial_state())
    for seed in range(20):
        observation, info = env.reset(seed=seed)
        inputs = {f"observation.{key}": np.float32([x]) for key, x in observation.items()}
        inputs |= dict(zip(names, map(np.float32, leaves), strict=True))
        mask = info["action_mask"] if name == RUNS[-1] else None
        if mask is not None:
            inputs["action_mask"] = mask[None].astype(bool)
        action, state = policy.act(observation, state, action_mask=mask)
        exported, *leaves = session.run(None, inputs)
        np.testing.assert_allclose(exported[0], action, atol=1e-5)
        assert "masks" not in name or env.legal[np.ravel(action)[0] + 1]


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("ppo priorities", [], "never reads.*priority_replay = False"),
        ("ppo hindsight", [], "never reads.*her_proportion = 0"),
        ("sac masks", [], "action_mask is for discrete actions"),
        ("dqn masks", ["create_environment.env_name='CartPole-v1'"], "slot 0, at step 0.*no mask"),
        ("dqn hindsight", ["create_environment.env_name='CartPole-v1'"], "needs a Dict obs"),
        ("dqn", ["TrainerConfig.her_proportion=4"], "from 0 to 1"),
        ("dqn priorities", ["TrainerConfig.num_iterations=0"], "the run has no end"),
        ("dqn memory", ["TrainerConfig.replay_buffer_length=14"], "Raise it to at least 15"),
        ("dqn demonstrations", ["TrainerConfig.replay_buffer_length=10"], "demonstrations take"),
        ("dqn demonstrations", ["create_environment.env_name='CartPole-v1'"], "does not fit"),
        ("sac demonstrations", ["create_environment.env_kwargs={}"], "actions are not those"),
        ("dqn", ["TrainerConfig.demonstrations='nothing-v0'"], "minari download"),
    ],
)
def test_bad_input_is_refused_before_there_is_a_folder(
    flags, name, params, message, capsys, monkeypatch
):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "minari")
    assert train.main([*flags(name, *params), "--root_dir=run", "--device=cpu"]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not Path("run").exists()
