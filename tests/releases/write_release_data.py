"""Captures what a release writes and offers, for the tests that hold later versions to it.

usage: python -m tests.releases.write_release_data tests/stored/<the release's commit>

Run it once, from the root of a checkout of the release, and commit the new folder. It uses whatever
alf_ddp is importable, through its public names alone. The tests find each such folder by
themselves, and take the commands from it, so the runs below may change between releases. Never
write an earlier release's folder again: it stands for what users have on their disks.
"""

import json
import os
import shutil
import sys
import tempfile
import threading
import zlib
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

import alf_ddp
from tests.commands import ROOT, gin_flags, metrics, train_here
from tests.releases.interface import describe_interface
from tests.workers import in_workers

# The checkpoint falls between two summaries and amid episodes, so that both have to come back.
TINY = (
    "TrainerConfig.dtype='float64'",
    "TrainerConfig.num_iterations=9",
    "TrainerConfig.checkpoint_interval=5",
    "TrainerConfig.summary_interval=3",
    "TrainerConfig.unroll_length=4",
    "create_environment.num_parallel_environments=3",
    "create_environment.env_kwargs={'max_episode_steps': 13}",
)
ACTOR = "ActorDistributionNetwork.fc_layer_params=(8,)"
ON_POLICY = (*TINY, ACTOR, "ValueNetwork.fc_layer_params=(8,)")
MINIBATCHES = ("TrainerConfig.mini_batch_size=5", "TrainerConfig.num_updates_per_train_iter=2")
# Replay has wrapped around by the checkpoint.
REPLAY = (
    *TINY,
    *MINIBATCHES,
    "TrainerConfig.initial_collect_steps=18",
    "TrainerConfig.replay_buffer_length=48",
)
CRITICS = (*REPLAY, ACTOR, "CriticNetwork.fc_layer_params=(8,)")
RUNS = {
    "ac_cartpole": (*ON_POLICY, "TrainerConfig.exact_blocks=2"),
    "ac_pendulum": (
        *ON_POLICY,
        "TrainerConfig.max_unrolls_per_update=3",
        "TrainerConfig.batch_sizes_from='batch_sizes.json'",
    ),
    "ppo_cartpole": (*ON_POLICY, *MINIBATCHES, "TrainerConfig.summarize_noise_scale=True"),
    "ppo_pendulum": (
        *ON_POLICY,
        *MINIBATCHES,
        "TrainerConfig.evaluate=True",
        "TrainerConfig.eval_interval=3",
        "TrainerConfig.num_eval_episodes=2",
        "TrainerConfig.callbacks=[@StopWithoutImprovement()]",
        "create_environment.wrappers=[@NormalizeObservation, @NormalizeReward]",
    ),
    "ppo_lstm_cartpole": (
        *ON_POLICY,
        *MINIBATCHES,
        "TrainerConfig.mini_batch_length=2",
        "EncodingNetwork.fc_layer_params=(8,)",
        "EncodingNetwork.lstm_hidden_size=4",
        "LinearSchedule.start=5e-5",  # or the output bias soon decides every greedy action
    ),
    "dqn_cartpole": (
        *REPLAY,
        "QNetwork.fc_layer_params=(8,)",
        "DqnAlgorithm.target_update_period=3",
    ),
    # With hindsight and priorities.
    "dqn_bit_flipping": (
        *REPLAY,
        "create_environment.env_kwargs={'bits': 4}",
        "QNetwork.fc_layer_params=(8,)",
        "TrainerConfig.priority_replay=True",
    ),
    "sac_pendulum": (*CRITICS, "TrainerConfig.partition_optimizer=True"),
    # An odd number of updates by the checkpoint, so that it falls amid the actor's delay.
    "td3_pendulum": (
        *CRITICS,
        "TrainerConfig.num_updates_per_train_iter=3",
        "TrainerConfig.initial_collect_steps=30",
    ),
}
WORKERS = {"sac_pendulum": 2}
# Rounds of 1, 2 and 2 unrolls before the checkpoint, and of 3 and the 1 that is left after it.
CHOICES = [
    {"step": step, "batch_size": 12 * unrolls, "base": 12, "noise_scale": 24.0}
    for step, unrolls in [(0, 1), (1, 2), (3, 3)]
]
EXPORTED = "ppo_lstm_cartpole"
RESULTS = ("episodes.csv", "metrics.jsonl", "model.safetensors", "batch_sizes.json")


def train_and_copy(flags, folder, copy):
    """Trains, and copies the folder as a kill just after its first checkpoint would leave it."""

    def watch(frame, event, _):
        is_start = event == "call" and frame.f_code.co_name == "train_iter"
        if is_start and not copy.exists() and any(folder.glob("checkpoints/[0-9]*")):
            left_out = shutil.ignore_patterns("logs", "tensorboard", ".lock")
            shutil.copytree(folder, copy, ignore=left_out)

    if not dist.is_initialized() or dist.get_rank() == 0:
        sys.setprofile(watch)
        threading.setprofile(watch)  # exact mode runs each block in a thread
    train_here(flags, folder)


def write_run(name, target):
    flags, workers = gin_flags(f"{name}.gin", *RUNS[name]), WORKERS.get(name, 1)
    in_workers(partial(train_and_copy, flags, Path(name), target / "run"), workers)
    assert 0 < metrics(target / "run")[-1]["updates"] < metrics(name)[-1]["updates"]
    (target / "unbroken").mkdir()
    for file in RESULTS:
        if Path(name, file).exists():
            shutil.copy(Path(name, file), target / "unbroken")

    policy = alf_ddp.load_policy(target / "run")
    if (space := policy.observation_space).shape is None:
        observations = {
            key: (random_batch(x.shape) > 0).astype(x.dtype) for key, x in space.items()
        }
    else:
        observations = random_batch(space.shape)
    (checkpoint,) = (target / "run/checkpoints").iterdir()
    facts = {
        "flags": flags,
        "workers": workers,
        "iteration": int(checkpoint.name),
        "float32_draws": float32_draws(),
        "greedy_returns": policy.evaluate(4).returns,
        "sampled_returns": policy.evaluate(4, greedy=False).returns,
        "observations": tree_map(np.ndarray.tolist, observations),
        "actions": policy.act(observations)[0].tolist(),
    }
    write_json(target / "facts.json", facts)


def write_export(target):
    alf_ddp.load_policy(target / "run").export(target / "policy.onnx")
    session = onnxruntime.InferenceSession(target / "policy.onnx")
    inputs = {x.name: random_batch(x.shape[1:], i) for i, x in enumerate(session.get_inputs())}
    outputs = {x.name: session.run([x.name], inputs)[0] for x in session.get_outputs()}
    assert len(np.unique(outputs["action"])) > 1  # or a constant would pass for the policy
    sides = {"inputs": inputs, "outputs": outputs}
    lists = {side: {k: v.tolist() for k, v in arrays.items()} for side, arrays in sides.items()}
    write_json(target / "policy.json", lists)


def float32_draws():
    """Initial weights are drawn like this, and CPUs without fused multiply-add round otherwise."""
    draws = torch.empty(1000).uniform_(-0.3, 0.3, generator=torch.Generator().manual_seed(0))
    return zlib.crc32(draws.numpy().tobytes())


def random_batch(shape, seed=0):
    """Multiples of 1/4, which are short in JSON and exact in float32."""
    return np.random.default_rng(seed).integers(-16, 17, (16, *shape)).astype("float32") / 4


def write_json(path, content):
    """An entry to a line, which is small and can still be searched."""
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    path.write_text(f"{{\n{lines}\n}}\n")


def main(folder):
    target = Path(folder).resolve()
    target.mkdir()
    package = Path(alf_ddp.__file__).parent
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        # First, since gin learns the names of other packages' wrappers as runs use them.
        write_json(target / "interface.json", describe_interface())
        write_json(Path("batch_sizes.json"), {"format_version": 1, "choices": CHOICES})
        for name in RUNS:
            write_run(name, target / name)
        write_export(target / EXPORTED)
    for file in filter(Path.is_file, target.rglob("*")):
        for place in (scratch, target, ROOT, package, sys.prefix):
            assert os.fsencode(place) not in file.read_bytes(), f"{file} names {place}"
    print(f"Captured {package} in {target}")


if __name__ == "__main__":
    main(*sys.argv[1:])
