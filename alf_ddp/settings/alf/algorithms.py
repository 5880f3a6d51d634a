"""Translates ALF's algorithm, with its networks, losses, optimizers and minibatches."""

import math
from typing import Any

from gymnasium import spaces

from alf_ddp import algorithms
from alf_ddp.common.gin_tree import Reference
from alf_ddp.settings.alf import converters
from alf_ddp.settings.alf.calls import Call
from alf_ddp.settings.alf.suites import Task, put_hindsight

_OURS = {"DdpgAlgorithm": "Td3Algorithm"}
_ON_POLICY = "ActorCriticAlgorithm", "PPOAlgorithm"
_ACTOR = "ActorDistributionNetwork"


def translate_algorithm(trainer: Call, task: Task) -> None:
    root = trainer.part("algorithm_ctor")
    agent = root if root and root.name == "Agent" else None
    if algorithm := agent.part("rl_algorithm_cls") if agent else root:
        _Algorithm(trainer, task, agent, algorithm).translate()
    elif not root:
        trainer.draft.is_partial = True
        trainer.refuse("algorithm_ctor", "Choose an algorithm, or include the file that does.")


def iterations_of(trainer: Call, slots: int) -> float:
    """Returns the number of iterations in the whole run, which is infinite without a limit."""
    steps = trainer.get("num_env_steps") / (slots * trainer.get("unroll_length"))
    # Where both are set, ALF measures its progress by the iterations alone.
    return float(trainer.get("num_iterations") or steps or math.inf)


class _Algorithm:
    def __init__(self, trainer: Call, task: Task, agent: Call | None, call: Call) -> None:
        self._trainer, self._task, self._agent, self._call = trainer, task, agent, call
        self._draft, self._ours = trainer.draft, _OURS.get(call.name, call.name)
        self._is_recurrent = False

    def translate(self) -> None:
        trainer, call = self._trainer, self._call
        space, kinds = self._task.action_space, getattr(algorithms, self._ours).action_spaces
        if space is not None and not isinstance(space, kinds):
            holder = (
                (self._agent, "rl_algorithm_cls") if self._agent else (trainer, "algorithm_ctor")
            )
            why = f"{call.name} cannot choose actions in a {type(space).__name__} space."
            Call.refuse(*holder, why)
        if call.name == "DdpgAlgorithm":
            self._draft.add("Td3Algorithm.policy_delay", 1, "DDPG is TD3 with these two settings.")
            self._draft.add("Td3Algorithm.target_noise", 0.0)
        call.copy(self._ours)
        {
            "SacAlgorithm": self._sac,
            "DdpgAlgorithm": self._ddpg,
            "DqnAlgorithm": self._dqn,
        }.get(call.name, self._actor_critic)()
        trainer.put("algorithm_ctor", value=Reference(self._ours))
        trainer.put("unroll_length", noted=call.name in _ON_POLICY)
        if call.name != "ActorCriticAlgorithm":
            self._minibatches()
        self._limits()

    def _limits(self) -> None:
        """With both limits, ALF ends at `num_iterations`, whereas ours ends at the first."""
        trainer = self._trainer
        iterations, steps = trainer.get("num_iterations"), trainer.get("num_env_steps")
        steps_per_iteration = self._task.slots * trainer.get("unroll_length")
        collecting = -(-steps // steps_per_iteration)
        trainer.put("num_iterations")
        if not 0 < collecting < iterations:
            trainer.put("num_env_steps", noted=bool(iterations and steps))
            return
        statement = trainer.statement("num_env_steps")
        assert statement is not None
        source = "" if trainer.statement("num_iterations") else " (ALF's default)"
        both = f"num_iterations is {iterations:,}{source}"
        remedy = "To end at these steps, set TrainerConfig.num_iterations = 0."
        if self._call.name != "ActorCriticAlgorithm":
            trainer.refuse(
                "num_env_steps",
                f"{both}, so ALF would stop collecting after iteration {collecting:,} and train on "
                f"without new steps, which has no counterpart here. {remedy} To collect in every "
                "iteration, set TrainerConfig.num_env_steps = 0.",
            )
        elif statement.is_parameter:
            # ALF's on-policy loop never looks at the steps.
            why = f"This would have no effect, here or in ALF, since {both}. {remedy}"
            trainer.refuse("num_env_steps", why)
        else:
            self._draft.ignored[statement] = f"{both}, and ALF's actor-critic collects in them all"

    # Each algorithm.

    def _actor_critic(self) -> None:
        call, is_ppo = self._call, self._call.name == "PPOAlgorithm"
        expected = "PPOLoss" if is_ppo else "ActorCriticLoss"
        loss = call.part("loss_class", otherwise=expected)
        is_implied = is_ppo and not call.statement("loss_class")  # ALF would take the other
        has_other = any(owner == "ActorCriticLoss" for _, owner, _ in self._draft.files.bindings)
        if (loss and loss.name != expected) or (is_implied and has_other):
            call.refuse("loss_class", f"{call.name} can only have @{expected}. Set that.")
        elif loss:
            if is_implied:
                call.remark("loss_class")
            loss.put("gamma", self._ours)
            loss.copy()
            if is_ppo:
                loss.put("normalize_advantages", noted=loss.get("normalize_advantages"))
            else:  # ALF has the lambda-return only as a by-product of GAE
                has_both = loss.get("use_td_lambda_return") and loss.get("use_gae")
                loss.put("use_td_lambda_return", value=has_both)
        self._policy("actor_network_ctor")
        self._network("value_network_ctor", "ValueNetwork")
        self._optimizers("optimizer")

    def _sac(self) -> None:
        call, space = self._call, self._task.action_space
        self._td_loss()
        target, entropy = call.get("target_entropy"), Reference("calc_default_target_entropy")
        if isinstance(target, Reference | None):
            rule = call.follow("target_entropy", target or entropy)
            rule.put("min_prob", value=round(_peaked_entropy(space, rule.get("min_prob")), 6))
        else:
            call.put("target_entropy")
        if isinstance(space, spaces.Discrete) or (
            space is None and call.statement("q_network_cls")
        ):
            self._draft.add(
                f"{self._ours}.actor_network_ctor", None, call.note("actor_network_cls")
            )
            self._network("q_network_cls", "QNetwork")
            self._optimizers("critic_optimizer", "alpha_optimizer")
        else:
            self._policy("actor_network_cls")
            self._network("critic_network_cls", "CriticNetwork")
            self._optimizers("actor_optimizer", "critic_optimizer", "alpha_optimizer")

    def _ddpg(self) -> None:
        self._td_loss()
        has_several = self._call.get("num_critic_replicas") > 1
        self._call.put("num_critic_replicas", self._ours, noted=has_several)
        self._network("actor_network_ctor", _ACTOR)
        self._network("critic_network_ctor", "CriticNetwork")
        self._optimizers("actor_optimizer", "critic_optimizer")

    def _dqn(self) -> None:
        self._td_loss()
        self._call.put("num_critic_replicas", noted=self._call.get("num_critic_replicas"))
        self._scheduled(self._call, "rollout_epsilon_greedy", self._ours, "epsilon")
        self._network("q_network_cls", "QNetwork")
        self._optimizers("q_optimizer")

    def _td_loss(self) -> None:
        if loss := self._call.part("critic_loss_ctor"):
            loss.copy(self._ours)

    # Their parts.

    def _network(self, argument: str, ours: str) -> Call | None:
        if network := self._call.part(argument):
            network.copy(ours)
            self._is_recurrent |= "RNN" in network.name
        return network

    def _policy(self, argument: str) -> None:
        network, space = self._network(argument, _ACTOR), self._task.action_space
        if network and space is not None and not isinstance(space, spaces.Box):
            network.part("discrete_projection_net_ctor")
        elif network and (head := network.part("continuous_projection_net_ctor")):
            head.copy()
            if head.name == "NormalProjectionNetwork":
                transform, bias = head.get("std_transform"), head.get("std_bias_initializer_value")
                if transform.name == "clipped_exp":
                    head.follow("std_transform", transform)
                is_softplus = transform.name == "softplus"
                deviation = math.log1p(math.exp(bias)) if is_softplus else math.exp(bias)
                head.put("std_bias_initializer_value", value=deviation, noted=is_softplus)
            if head.get("scale_distribution") != (self._call.name == "SacAlgorithm"):
                head.remark("scale_distribution")

    def _optimizers(self, *arguments: str) -> None:
        for argument in arguments:
            own = (
                self._call.get(argument) or self._call.statement(argument) in self._draft.obstacles
            )
            holder, name = (self._call, argument) if own else (self._agent, "optimizer")
            if not (holder and (optimizer := holder.part(name))):
                if not (holder and holder.statement(name) in self._draft.obstacles):
                    self._call.refuse(
                        argument,
                        "This optimizer is missing, and ALF needs one too. Set it, for example "
                        "to @Adam().",
                    )
                continue
            scope = argument.removesuffix("_optimizer") if len(arguments) > 1 else ""
            kind = optimizer.name.removesuffix("TF")
            ours = f"{scope}/{kind}" if scope else kind
            self._call.put(argument, self._ours, Reference(kind, scope, is_called=True))
            self._scheduled(optimizer, "lr", ours, f"{scope}_lr".lstrip("_"))
            optimizer.copy(ours)
            if optimizer.get("gradient_clipping"):
                is_global = optimizer.get("clip_by_global_norm")
                optimizer.put("clip_by_global_norm", ours, noted=not is_global)
                if is_global and scope and not own:
                    self._draft.notes.append("Here each part's gradient is clipped alone.")

    def _scheduled(self, call: Call, argument: str, owner: str, scope: str) -> None:
        """Puts a number, or a straight line between two."""
        if not isinstance(reference := call.get(argument), Reference):
            call.put(argument, owner)
            return
        scheduler, slots = call.follow(argument, reference), self._task.slots
        iterations = iterations_of(self._trainer, slots)
        steps = iterations * slots * self._trainer.get("unroll_length")
        whole = {"percent": 1, "iterations": iterations, "env_steps": steps}
        try:
            (first, start), (last, end), *rest = (
                map(converters.number, converters.sequence(point))
                for point in scheduler.get("schedule")
            )
            fraction = last / whole[scheduler.get("progress_type")]
            if first or fraction <= 0 or any(value != end for _, value in rest):
                raise ValueError
        except (ValueError, KeyError):
            call.refuse(
                argument,
                "A schedule can only be one straight line from 0 on, after which the value stays "
                "constant. Its progress_type must be the 'percent', 'iterations' or 'env_steps' "
                "of a run that has an end.",
            )
            return
        call.put(argument, owner, Reference("LinearSchedule", scope, is_called=True))
        for name, value in (("start", start), ("end", end), ("fraction", fraction)):
            self._draft.add(f"{scope}/LinearSchedule.{name}", value, "", call.statement(argument))

    # What they learn from.

    def _minibatches(self) -> None:
        trainer, is_ppo = self._trainer, self._call.name == "PPOAlgorithm"
        size, unroll = trainer.get("mini_batch_size"), trainer.get("unroll_length")
        length = trainer.get("mini_batch_length") or unroll
        if is_ppo and size:
            self._spread(size, sequences=self._task.slots * (unroll // min(length, unroll)))
        else:
            trainer.put("mini_batch_size", value=size or self._task.slots, noted=not size)
        if is_ppo:
            trainer.put("mini_batch_length", value=min(length, unroll), noted=False)
            if unroll % min(length, unroll):
                trainer.refuse("mini_batch_length", "It must divide the unroll_length.")
            for argument in ("whole_replay_buffer_training", "clear_replay_buffer"):
                if not trainer.get(argument):
                    trainer.refuse(
                        argument, "PPO learns only from its last unroll. Set it to True."
                    )
        else:
            trainer.put("mini_batch_length", value=length - 1)
            if length < 2:
                trainer.refuse(
                    "mini_batch_length", "A transition takes 2 of ALF's steps. Raise it."
                )
            self._replay()
        trainer.put("num_updates_per_train_iter", noted=is_ppo)
        if self._is_recurrent and not trainer.get("use_rollout_state"):
            trainer.remark("use_rollout_state")

    def _spread(self, size: int, sequences: int) -> None:
        """ALF enlarges PPO's minibatches so that they take in a remainder: 264 by 32 is 8 of 33."""
        whole_minibatches = sequences // size
        spread = -(-sequences // whole_minibatches) if whole_minibatches else size
        notes = []
        if spread != size:
            notes.append(
                f"Minibatches of {size} leave a remainder of an unroll's {sequences} sequences, "
                "so ALF enlarges them to this."
            )
        if last := sequences % spread:
            notes.append(
                f"An epoch's last minibatch has {last} sequences. ALF multiplies its loss by "
                f"{last}/{spread}, and ours does not."
            )
        self._draft.add(
            "TrainerConfig.mini_batch_size",
            value=spread,
            note=" ".join(notes),
            origin=self._trainer.statement("mini_batch_size"),
        )

    def _replay(self) -> None:
        trainer = self._trainer
        trainer.get("clear_replay_buffer")  # which does nothing without the next
        if trainer.get("whole_replay_buffer_training"):
            why = f"{self._call.name} can only draw minibatches from replay here. Set it to False."
            trainer.refuse("whole_replay_buffer_training", why)
        total = trainer.get("replay_buffer_length") * self._task.slots
        trainer.put("replay_buffer_length", value=total)
        trainer.put("initial_collect_steps", noted=trainer.get("initial_collect_steps") > 0)
        if trainer.get("priority_replay"):
            trainer.put("priority_replay", value=self._call.get("calculate_priority"))
            if self._call.get("calculate_priority"):
                trainer.put("priority_replay_alpha")
                self._scheduled(trainer, "priority_replay_beta", trainer.name, "beta")
                trainer.put("priority_replay_eps")
        if hindsight := Call(self._draft, "ReplayBuffer").part("postprocess_exp_fn"):
            put_hindsight(hindsight)


def _peaked_entropy(space: Any, min_prob: float) -> float:
    """Returns the entropy from which ALF derives SAC's default target.

    For discrete actions, one action has all of the probability except `min_prob`. For continuous
    actions, the distribution is uniform over the fraction `min_prob` of [-1, 1] in each dimension.
    """
    if isinstance(space, spaces.Box):
        return math.prod(space.shape) * math.log(2 * min_prob)
    if not isinstance(space, spaces.Discrete) or space.n == 1:
        return 0.0
    return -min_prob * math.log(min_prob / (space.n - 1)) - (1 - min_prob) * math.log(1 - min_prob)
