"""The path of a GPU, as far as it can be followed without one.

Tensors on the `meta` device have no values. So whatever would wait for a GPU raises an error, as
does an operation that mixes them with the CPU's.
"""

import sys
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

from alf_ddp.algorithms import (
    ActorCriticAlgorithm,
    Adam,
    DqnAlgorithm,
    LinearSchedule,
    PPOAlgorithm,
    SacAlgorithm,
    Td3Algorithm,
)
from alf_ddp.common import device_copies
from alf_ddp.environments import create_environment
from alf_ddp.networks import QNetwork
from examples.batched_environment import Pucks
from tests.engines import learner_of, start_engine

UNROLL = 6
CLIPPED = Adam(gradient_clipping=1.0)
PIXEL_DQN = partial(
    DqnAlgorithm,
    q_network_ctor=partial(QNetwork, conv_layer_params=[(4, 8, 4)]),
    epsilon_greedy=LinearSchedule(1.0),
)
PENDULUM = {"env_name": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 4}}
BREAKOUT = {"env_name": "BreakoutNoFrameskip-v4", "env_kwargs": {"max_episode_steps": 20}}
PUCKS = {"env_load_fn": Pucks, "batched": True}


@pytest.mark.parametrize(
    ("kind", "options", "waits"),
    [
        # The actions of each step, and once where an unroll needs bootstrapping.
        (ActorCriticAlgorithm, {"env_name": "CartPole-v1"}, UNROLL + 1),
        (PPOAlgorithm, PENDULUM, UNROLL + 1),
        (SacAlgorithm, PENDULUM, UNROLL),
        (PIXEL_DQN, BREAKOUT, UNROLL),
        (Td3Algorithm, PENDULUM | {"overlap": True}, 2 * UNROLL),
        (PPOAlgorithm, PUCKS, 0),
        (SacAlgorithm, PUCKS, UNROLL),  # replay's bookkeeping needs the rewards and ends
    ],
)
def test_the_host_waits_for_the_device_only_to_fetch_actions(kind, options, waits, monkeypatch):
    seen, numpy = Counter(), torch.Tensor.numpy
    is_started = False  # until then, what is fetched are the faults of the first observations

    def fetched(tensor, force=False):
        if not (tensor.is_meta and force):
            return numpy(tensor, force=force)
        seen["waits"] += 1
        return numpy(torch.full(tensor.shape, is_started, dtype=tensor.dtype))

    monkeypatch.setattr(torch.Tensor, "numpy", fetched)
    optimizers = sys.modules["torch.optim.optimizer"]
    monkeypatch.setattr(optimizers, "_get_fused_kernels_supported_devices", lambda: ["meta"])
    # As on the way to a GPU, parameters then stay the same objects.
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    recipe = create_environment(num_parallel_environments=2, **options)
    ctor = partial(kind, optimizer=CLIPPED)
    engine = start_engine(ctor, recipe, "meta", unroll_length=UNROLL, record_steps=False)
    seen.clear()
    is_started = True
    with learner_of(engine).running():
        for _ in range(4):
            learner_of(engine).train_iter(UNROLL)
    engine.environment.close()
    assert engine.algorithm.num_updates >= 4
    assert seen["waits"] == 4 * waits
    if replay := learner_of(engine)._collector.replay:
        batch = replay.sequences(np.zeros(3, int), np.zeros(3, int), 1, 1, 0.9)
        assert all(tensor.is_meta for tensor in batch[:6])


def test_pixels_go_to_a_gpu_pinned_as_uint8_and_without_blocking(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: calls.append(x.dtype) or x)
    monkeypatch.setattr(torch.Tensor, "to", lambda x, *args, **options: calls.append(options))
    device_copies.send(np.zeros(4, np.uint8), torch.device("cuda:0"))
    assert calls == [torch.uint8, {"non_blocking": True}]
