"""SBX, which is Stable-Baselines3 on JAX, on one workload. Prints the result as a line of JSON.

Where its work cannot be made equal:
- PPO has an optimizer for each network, so it clips their gradients separately.
- On Atari each network has its own encoder, and an update copies the weights between the two.
  So the encoder runs and is trained twice.
- DQN ignores the schedule of the learning rate.
- DQN and SAC do an iteration's updates in one call, so start-up includes all of the first's.
"""

import math
import os
from typing import Any

import measure
import torch
from run_sb3 import Marker, make_envs
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv
from workloads import Workload


def make_model(work: Workload, settings: measure.Settings, envs: VecEnv) -> BaseAlgorithm:
    import jax
    from sbx import DQN, PPO, SAC

    policy: dict[str, Any] = {
        "net_arch": [] if work.is_atari else list(work.hidden),  # NatureCNN has the dense layer
        "activation_fn": {"relu": jax.nn.relu, "tanh": jax.nn.tanh}[work.activation],
        "optimizer_kwargs": {"eps": settings.adam_eps},
    }
    common: dict[str, Any] = {
        "policy": "CnnPolicy" if work.is_atari else "MlpPolicy",
        "env": envs,
        "learning_rate": (lambda left: left * settings.lr) if settings.lr_decays else settings.lr,
        "gamma": settings.gamma,
        "batch_size": work.batch,
        "policy_kwargs": policy,
        "seed": 0,
        "device": "cpu",
    }
    if work.algorithm == "ppo":
        policy["log_std_init"] = math.log(measure.INITIAL_STD)
        model = PPO(
            **common,
            n_steps=work.unroll,
            n_epochs=work.epochs,
            gae_lambda=settings.td_lambda,
            ent_coef=settings.entropy,
            clip_range=settings.ratio_clip,
            max_grad_norm=work.clip_gradients,
        )
        # The first time limit would compile this, perhaps while the clock runs.
        observation, _ = model.policy.prepare_obs(model.observation_space.sample())
        model.vf.apply(model.policy.vf_state.params, observation).flatten()
        return model
    common |= {
        "buffer_size": work.replay,
        "learning_starts": work.initial_steps,
        "train_freq": work.unroll,
        "gradient_steps": work.updates,
    }
    if work.algorithm == "sac":
        policy["n_critics"] = 2
        return SAC(**common, tau=measure.SAC_TAU, policy_delay=1)
    return DQN(
        **common,
        target_update_interval=measure.TARGET_PERIOD * work.slots * work.unroll // work.updates,
        exploration_fraction=measure.EXPLORATION_FRACTION,
        exploration_final_eps=measure.FINAL_EPSILON,
    )


class JaxMeter(measure.Meter):
    """Reads the optimizers' states, since no hook reaches into a compiled call."""

    def __init__(self, work: Workload, model: BaseAlgorithm):
        import jax

        self._model = model
        self._block = jax.block_until_ready
        trees = [state.params for state in self._states()]
        if work.shared:  # the value function's encoder is a copy of the actor's
            trees[1] = trees[1]["params"]["Dense_0"]
        super().__init__(work, sum(leaf.size for leaf in jax.tree.leaves(trees)))
        self._watch_first_call("_one_update" if work.algorithm == "ppo" else "train")
        jax.monitoring.register_event_duration_secs_listener(self._refuse_compiling)

    def _states(self) -> list[Any]:
        held = vars(self._model.policy) | vars(self._model)
        names = "actor_state", "vf_state", "qf_state", "ent_coef_state"
        return [held[name] for name in names if name in held]

    def _watch_first_call(self, name: str) -> None:
        def first(*arguments: Any, **options: Any) -> Any:
            delattr(self._model, name)  # so that no later update pays for this
            result = self._block(getattr(self._model, name)(*arguments, **options))
            self._note_first_update()
            return result

        setattr(self._model, name, first)

    def _refuse_compiling(self, event: str, *_: object, **details: object) -> None:
        if event.endswith("backend_compile_duration") and len(self._marks) == 1:
            raise SystemExit(f"JAX compiled after the warm-up: {details}")

    def _wait(self) -> None:
        self._block(self._states())

    def _updates(self) -> int:
        steps = {int(state.step) for state in self._states()}
        if len(steps) > 1:
            raise SystemExit(f"The optimizers took different numbers of steps: {steps}")
        return steps.pop()


def main() -> None:
    flags, work, settings = measure.set_up(__doc__)
    if flags.device != "cpu" or work.algorithm == "ac":
        raise SystemExit("SBX has no A2C, and this script runs it on the CPU only.")
    torch.set_num_threads(1)  # torch only holds the buffers, and its idle threads would spin
    # JAX is imported later: it starts a thread for each core it may use, and is unsafe to fork.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: flags.threads])
    envs = make_envs(work, settings.gamma, flags.subprocesses)
    model = make_model(work, settings, envs)
    meter = JaxMeter(work, model)
    model.learn(settings.total_steps, Marker(meter), log_interval=None)
    envs.close()
    meter.report()


if __name__ == "__main__":
    main()
