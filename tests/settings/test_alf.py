"""ALF's gin files. The expected values are worked out by hand from what ALF's source does."""

import math
import re
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from alf_ddp import InputError, convert, load_policy, train, train_from_gin
from alf_ddp.common.gin_tree import read_settings
from alf_ddp.engine.settings import find_sizes
from alf_ddp.environments.backends.batched import open_environment
from alf_ddp.environments.loaders import find_spec, load_gymnasium
from alf_ddp.settings.alf import simulators, table
from alf_ddp.settings.alf.translator import translate
from alf_ddp.settings.gin_files import BUNDLED, GinTables
from alf_ddp.settings.gin_run import read_source
from alf_ddp.settings.imports import ImportFolders
from alf_ddp.training.build import build_algorithm
from tests.commands import ROOT, assert_same_run, execution, gin_flags, metrics, train_here, weights
from tests.settings.alf_files import FILES, write_files
from tests.training.test_exact import assert_same_bits
from tests.training.test_resume import kill
from tests.workers import in_workers

TRAINED = ["ac", "ppo", "sac", "sac_discrete", "dqn", "ddpg"]
SHORT = "TrainerConfig.num_iterations=12", "TrainerConfig.summary_interval=4"


@pytest.fixture(autouse=True)
def _files():
    write_files()


@contextmanager
def built(file, *params):
    with GinTables().in_force():
        config, recipe = read_source([file], params).read()
        environment = open_environment(recipe, 0, range(1), "cpu", torch.float32)
        spaces = environment.observation_space, environment.action_space
        environment.close()
        algorithm, _ = build_algorithm(config, spaces, 0)
        find_sizes(config, algorithm, recipe.num_parallel_environments)
        yield algorithm, config, recipe


def widths(network):
    """Of its dense layers, in and out."""
    return [x.weight.shape[::-1] for x in network.modules() if isinstance(x, nn.Linear)]


def optimizers(algorithm):
    return {group.name: group.settings for group in algorithm.parameter_groups()}


def converted(capsys, *arguments):
    assert convert.main(list(arguments)) == 0
    return capsys.readouterr().out


def refusal(capsys, file, *params):
    assert train.main([*gin_flags(file, *params), "--root_dir=run", "--device=cpu"]) == 2
    assert not Path("run").exists()
    return capsys.readouterr().err


def test_actor_critic_has_alfs_defaults():
    with built("ac.gin") as (algorithm, config, recipe):
        assert widths(algorithm.actor) == [(2 * 6, 12), (12, 7), (7, 3)]
        assert widths(algorithm.critic) == [(2 * 6, 1)]
        assert (config.unroll_length, recipe.num_parallel_environments) == (8, 6)
        assert (recipe.reward_clip, recipe.reward_scale) == (4, 0.25)
        loss, optimizer = algorithm.loss, optimizers(algorithm)[""]
        assert (loss.td_loss_weight, loss.entropy_regularization, loss.huber_delta) == (1, 0, 1)
        assert (algorithm.gamma, loss.use_gae, loss.use_td_lambda_return) == (0.99, False, False)
        assert (optimizer.lr, optimizer.gradient_clipping) == (2e-3, 0.1)
        assert not optimizer.clip_by_global_norm


def test_ppo_takes_its_base_classs_settings_but_not_those_of_its_losss():
    with built("ppo.gin") as (algorithm, config, recipe):
        assert recipe.env_name == "Pendulum-v1"
        assert widths(algorithm.actor) == [(3, 6), (6, 1)]
        assert isinstance(algorithm.actor.body.dense[1], nn.Tanh)
        assert algorithm.actor.head.log_std.exp().item() == pytest.approx(math.log(2))
        assert widths(algorithm.critic) == [(3, 4), (4, 1)]
        assert algorithm.critic.body.core.hidden_size == 3
        sizes = config.mini_batch_size, config.mini_batch_length, config.num_updates_per_train_iter
        assert sizes == (5, 4, 4)
        loss, optimizer = algorithm.loss, optimizers(algorithm)[""]
        assert (algorithm.gamma, loss.td_loss_weight, loss.entropy_regularization) == (0.9, 1, 0.03)
        assert (optimizer.eps, optimizer.clip_by_global_norm) == (1e-7, True)
        # 100 steps are a quarter of 20 iterations of 5 times 4.
        assert [optimizer.lr(x) for x in (0, 0.125, 0.5)] == pytest.approx([1e-3, 5.5e-4, 1e-4])
        assert algorithm.normalizers.observation(torch.tensor([9.0, -9, 0])).tolist() == [
            0.5,
            -0.5,
            0,
        ]


def test_sac_counts_replay_for_each_environment_and_steps_as_transitions():
    with built("sac.gin") as (algorithm, config, _):
        assert widths(algorithm.actor) == [(3, 9), (9, 5), (5, 1), (5, 1)]
        assert widths(algorithm.critics) == [(3 + 1, 11), (11, 1)] * 2
        sizes = config.mini_batch_size, config.mini_batch_length, config.replay_buffer_length
        assert sizes == (4, 2, 150)
        assert (config.num_updates_per_train_iter, config.initial_collect_steps) == (4, 12)
        rates = {name: each.lr for name, each in optimizers(algorithm).items() if name}
        assert rates == {"actor": 1e-4, "critic": 4e-4, "alpha": 7e-3}
        assert (algorithm.gamma, algorithm.td_lambda) == (0.97, 0.95)
        assert (algorithm.target_update_tau, algorithm.log_alpha.item()) == pytest.approx(
            (0.05, -1)
        )
        assert algorithm.target_entropy == pytest.approx(math.log(0.2))
        assert config.priority_replay
    with built("sac.gin", "SacAlgorithm.calculate_priority=False") as (_, config, _):
        assert not config.priority_replay


def test_discrete_sac_dqn_and_ddpg():
    with built("sac_discrete.gin") as (algorithm, config, recipe):
        assert (recipe.env_name, algorithm.actor) == ("CartPole-v0", None)
        assert algorithm.target_entropy == pytest.approx(0.2302585 + 0.0948245)
        assert (config.mini_batch_size, config.replay_buffer_length) == (4, 4096)
    with built("dqn.gin") as (algorithm, _, _):
        assert widths(algorithm.q) == [(4, 8), (8, 2)]
        assert (algorithm.target_update_period, algorithm.target_update_tau) == (3, 0.05)
        assert (algorithm.huber_delta, algorithm.epsilon_greedy(0.25)) == (None, 0.525)
    with built("ddpg.gin") as (algorithm, _, _):
        assert widths(algorithm.critics) == [(2 + 1, 1)]
        assert (algorithm.policy_delay, algorithm.target_noise) == (1, 0)
        assert (algorithm.exploration_noise, algorithm.exploration_damping) == (0.2, 0.15)
        assert (algorithm.random_action_probability, algorithm.action_l2) == (0.3, 0.1)


def extended(file, *lines):
    Path("mine.gin").write_text("\n".join([f"include '{file}'", *lines]))
    return "mine.gin"


@pytest.mark.parametrize("file", ["sac.gin", "ddpg.gin", "dqn.gin", "ppo.gin"])
def test_training_on_after_the_last_step_is_refused_with_the_remedy(capsys, file):
    both = extended(file, "TrainerConfig.num_iterations = 50", "TrainerConfig.num_env_steps = 120")
    message = refusal(capsys, both)
    assert "line 3: TrainerConfig.num_env_steps = 120" in message
    assert re.search("stop collecting.*set TrainerConfig.num_iterations = 0", message)
    text = converted(capsys, both, "--gin_param=TrainerConfig.num_iterations=0")
    assert read_settings(text)["TrainerConfig.num_env_steps"] == "120"


def test_alfs_default_iterations_count_as_a_limit(capsys):
    message = refusal(capsys, extended("sac.gin", "TrainerConfig.num_env_steps = 120"))
    assert "is 1,000 (ALF's default), so ALF would stop collecting after iteration 20 " in message


@pytest.mark.parametrize(("steps", "status"), [(54, 2), (55, 0), (60, 0), (10**6, 0)])
def test_both_limits_translate_if_every_iteration_collects(steps, status):
    # An iteration has 6 steps, so the tenth starts after 54.
    limits = "TrainerConfig.num_iterations = 10", f"TrainerConfig.num_env_steps = {steps}"
    assert convert.main([extended("sac.gin", *limits)]) == status


def test_actor_critic_with_both_limits_runs_and_schedules_by_its_iterations(capsys):
    file = extended(
        "ac.gin",
        "TrainerConfig.num_iterations = 4",
        "TrainerConfig.num_env_steps = 96",
        "TrainerConfig.record_steps = False",
        "ActorCriticAlgorithm.optimizer = @Adam(lr=@LinearScheduler('iterations'))",
        "LinearScheduler.schedule = [(0, 1e-3), (1, 1e-4)]",
    )
    train_here(gin_flags(file), "run")
    assert re.search("Ignored.*TrainerConfig.num_env_steps", capsys.readouterr().err)
    assert metrics("run")[-1]["env_steps"] == 4 * 6 * 8
    settings = read_settings(Path("run/config.gin").read_text())
    assert settings["lr/LinearSchedule.fraction"] == "0.25"


@pytest.mark.parametrize(
    ("unroll", "length", "size", "expected"),
    [
        (33, 1, 32, 33),  # 264 sequences: 8 of 33
        (66, 2, 32, 33),
        (32, 1, 32, 32),
        (25, 1, 64, 67),  # 200: 67, 67 and 66
        (33, None, 3, 4),  # 8: 2 of 4
        (33, 99, 5, 8),
        (33, 1, 300, 300),  # all in one
    ],
)
def test_ppos_minibatches_take_in_the_remainder(capsys, unroll, length, size, expected):
    file = extended(
        "ppo.gin",
        "create_environment.num_parallel_environments = 8",
        f"TrainerConfig.unroll_length = {unroll}",
        f"TrainerConfig.mini_batch_length = {length}",
        f"TrainerConfig.mini_batch_size = {size}",
    )
    assert read_settings(converted(capsys, file))["TrainerConfig.mini_batch_size"] == str(expected)


def test_ppo_takes_no_step_on_a_remainder_unless_the_file_is_ours(capsys):
    file = extended(
        "ppo.gin",
        "TrainerConfig.mini_batch_length = 1",
        "TrainerConfig.mini_batch_size = 9",
        "TrainerConfig.num_updates_per_train_iter = 1",
        "TrainerConfig.num_iterations = 1",
        "TrainerConfig.record_steps = False",
    )
    train_here(gin_flags(file), "alfs")
    train_here(gin_flags("alfs/config.gin", "TrainerConfig.mini_batch_size=9"), "ours")
    # The 20 sequences are 10 and 10, or else 9, 9 and 2.
    assert [metrics(run)[-1]["updates"] for run in ("alfs", "ours")] == [2, 3]


def test_breakout_is_the_bundled_run():
    short = {"create_environment.num_parallel_environments": 2, "TrainerConfig.num_env_steps": 32}
    short["TrainerConfig.native"] = False
    train_from_gin("breakout.gin", short, "alfs", device="cpu")
    train_from_gin(BUNDLED / "ac_breakout.gin", short, "ours", device="cpu")
    assert Path("alfs/model.safetensors").stat().st_size > 10**7
    torch.testing.assert_close(*(weights(x) for x in ("alfs", "ours")), rtol=0, atol=0)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("alf")
    write_files(root)

    def train_all(kind):
        for name in TRAINED:
            native = f"TrainerConfig.record_steps={name in ('sac_discrete', 'ddpg')}"
            flags = gin_flags(root / f"{name}.gin", *SHORT, "TrainerConfig.dtype='float64'", native)
            train_here(flags, root / f"{name} {kind}")

    train_all("alone")
    in_workers(partial(train_all, "shared"), 3)
    return root


@pytest.mark.parametrize("name", TRAINED)
def test_three_workers_give_the_run_of_one(runs, name):
    assert_same_run(runs / f"{name} shared", runs / f"{name} alone")
    assert metrics(runs / f"{name} alone")[-1]["updates"] >= 12
    if name in ("sac_discrete", "ddpg"):
        assert set(map(execution(runs / f"{name} shared").get, ("acting", "learning"))) == {
            "native"
        }


def test_a_killed_run_resumes_from_its_translation_with_the_same_bits(capsys):
    more = "TrainerConfig.exact_blocks=2", "TrainerConfig.checkpoint_interval=3"
    params = *SHORT, *more, "TrainerConfig.partition_optimizer=True"
    train_here(gin_flags("ddpg.gin", *params), "alone")
    kill(partial(train_here, gin_flags("ddpg.gin", *params), "run"), 2, iteration=8)
    capsys.readouterr()
    Path("ours.gin").write_text(
        converted(capsys, "ddpg.gin", *(f"--gin_param={x}" for x in params))
    )
    train_here(gin_flags("ours.gin"), "run")
    assert "translated" not in capsys.readouterr().err
    assert_same_bits("run", "alone")


@pytest.mark.parametrize(("name", "size"), [("ddpg", 2), ("sac_discrete", 4)])
def test_the_run_needs_its_files_no_more(runs, name, size):
    text = (runs / f"{name} alone/config.gin").read_text()
    assert text.startswith(f"# Translated from ALF's {name}.gin.")
    assert "# TrainerConfig.replay_buffer_length: In ALF this is the length for each" in text
    assert read_settings(text)["TrainerConfig.replay_buffer_length"] == "4096"
    policy = load_policy(runs / f"{name} alone")
    policy.export("policy.onnx")
    inputs = {"observation": np.full((1, size), 0.1, "f")}
    inputs |= {"state.noise": np.zeros((1, 1), "f")} if name == "ddpg" else {}
    action = onnxruntime.InferenceSession("policy.onnx").run(None, inputs)[0]
    np.testing.assert_allclose(action, policy.act(inputs["observation"])[0], atol=1e-6)


def test_hindsight_on_a_retired_fetch_task():
    params = "create_environment.num_parallel_environments=1", "TrainerConfig.unroll_length=50"
    short = "TrainerConfig.num_iterations=1", "TrainerConfig.record_steps=False"
    train_here(gin_flags("her.gin", *params, *short), "run")
    assert metrics("run")[-1]["info/is_success"] in (0, 1)
    assert (
        read_settings(Path("run/config.gin").read_text())["TrainerConfig.her_proportion"] == "0.8"
    )
    params = "suite_robotics.load.concat_desired_goal=1", "TrainerConfig.data_transformer_ctor=None"
    with built("her.gin", *params) as (algorithm, _, _):
        assert widths(algorithm.actor) == [(10 + 3, 5), (5, 4)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Hopper-v2", "Hopper-v4"),
        ("Pusher-v2", "Pusher-v5"),
        ("BipedalWalker-v2", "BipedalWalker-v3"),
        ("Pendulum-v1", "Pendulum-v1"),
    ],
)
def test_retired_environments(capsys, old, new):
    text = converted(capsys, "sac.gin", f"--gin_param=create_environment.env_name='{old}'")
    assert read_settings(text)["create_environment.env_name"] == repr(new)
    assert ("has retired" in text) == (old != new)


def uninstall_simulators(monkeypatch):
    for module in simulators.MODULES:
        monkeypatch.setitem(sys.modules, module, None)


@pytest.mark.parametrize(
    ("file", "name", "extra"),
    [
        ("sac.gin", "BipedalWalker-v2", "box2d"),
        ("sac_discrete.gin", "LunarLander-v2", "box2d"),
        ("ppo.gin", "CarRacing-v0", "box2d"),
        ("sac.gin", "Humanoid-v2", "mujoco"),
        ("her.gin", "FetchPush-v1", "robotics"),
    ],
)
def test_only_training_needs_the_simulator(capsys, monkeypatch, file, name, extra):
    file = extended(file, f"create_environment.env_name = '{name}'")
    expected = translate([file], params=[], imports=ImportFolders(), needs_simulator=True).text
    capsys.readouterr()
    uninstall_simulators(monkeypatch)
    assert converted(capsys, file) == expected
    assert f"needs the '{extra}' extra: pip install" in refusal(capsys, file)


def test_without_the_simulator_its_import_stays_and_mistakes_are_still_found(capsys, monkeypatch):
    uninstall_simulators(monkeypatch)
    lander = "create_environment.env_name = 'LunarLander-v2'"
    assert "\nimport Box2D\n" in converted(capsys, extended("dqn.gin", "import Box2D", lander))
    for file, message in (("ddpg.gin", "cannot choose"), ("breakout.gin", "No other environment")):
        assert convert.main([extended(file, lander)]) == 2
        assert message in capsys.readouterr().err


def test_what_is_known_without_a_simulator_is_what_the_simulator_says():
    find_spec("gymnasium_robotics:FetchReach")
    names = set()
    for spec in gymnasium.registry.values():
        if re.match(r"gymnasium\.envs\.(box2d|mujoco)", str(spec.entry_point)):
            names.add(find_spec(spec.name).id)
        elif re.match("Fetch|Hand", spec.id):
            latest = find_spec(spec.name).id
            assert simulators.latest_robotics_id(spec.name) == latest
            # The variants of a task differ in their rewards, sensors and goals, not their actions.
            if not re.search("Dense|Sensors|Rotate|Full", latest):
                names.add(f"gymnasium_robotics:{latest}")
    assert len(names) >= 24
    for name in names:
        known = simulators.known_outline(name)
        with load_gymnasium(name) as env:
            assert known.has_pixels == (len(env.observation_space.shape or ()) == 3), name
            if isinstance(env.action_space, gymnasium.spaces.Box):
                assert known.action_space.shape == env.action_space.shape, name
            else:
                assert known.action_space == env.action_space, name


def test_what_is_ignored_is_listed_with_its_line(capsys):
    text = converted(capsys, "ac.gin")
    assert (
        "ALF's summaries and checks):\n#   ac.gin, line 16: TrainerConfig.debug_summaries" in text
    )
    assert "in this run either):\n#   ac.gin, line 10: ActorDistributionNetwork.fc_layer" in text
    assert "separately, as in ALF.\nAdam.clip_by_global_norm = False\n" in text
    train_here(gin_flags("ac.gin", "TrainerConfig.num_iterations=1"), "run")
    assert re.search("was translated.*\nIgnored.*debug_summaries", capsys.readouterr().err)


def test_parameters_take_alfs_names_and_ours(capsys):
    def setting(name, *params):
        text = converted(capsys, "sac.gin", *(f"--gin_param={x}" for x in params))
        return read_settings(text)[name]

    assert (
        setting("TrainerConfig.replay_buffer_length", "TrainerConfig.replay_buffer_length=7")
        == "21"
    )
    assert setting("ActorDistributionNetwork.fc_layer_params", "WIDTHS=(2,)") == "(2,)"
    assert setting("actor/Adam.lr", "slow/Adam.lr=0.5") == "0.5"
    assert setting("critic/Adam.lr", "critic/Adam.lr=0.25") == "0.25"
    assert setting("SacAlgorithm.gamma", "SacAlgorithm.gamma=0.125") == "0.125"
    options = "create_environment.env_kwargs"
    assert setting(options, f"{options}={{'g': 2}}") == "{'g': 2, 'max_episode_steps': 10}"
    wrappers = (
        "TrainerConfig.data_transformer_ctor=@FrameStacker",
        "create_environment.wrappers=[@ClipAction]",
    )
    assert (
        setting("create_environment.wrappers", *wrappers) == "(@ClipAction, @FrameStackObservation)"
    )
    stop = "TrainerConfig.callbacks=[@StopAtReturn()]", "StopAtReturn.threshold=3"
    assert setting("StopAtReturn.threshold", *stop) == "3"


def test_all_obstacles_come_in_one_message_with_their_lines(capsys):
    lines = [
        "import no_such_simulator",
        "Agent.rl_algorithm_cls = @TracAlgorithm",
        "TracAlgorithm.action_dist_clip_per_dim = 0.01",
        "create_environment.env_load_fn = @suite_carla.load",
        "Agent.enforce_entropy_target = 1",
        "TrainerConfig.data_transformer_ctor = [@RewardShifting]",
        "ValueNetwork.conv_layer_params = ((4, 3, 1, 1),)",
        "ValueNetwork.activation = @torch.sigmoid",
        "TrainerConfig.unroll_length = %NOTHING",
        "TrainerConfig.num_iterations = 2 * 3",
        "TrainerConfig.evaluat = 1",
        "SacAlgorithm.max_log_alpha = 0",
        "EncodingNetwork.use_fc_bn = True",
        "Agent.optimizer = @AdamW()",
    ]
    Path("far.gin").write_text("\n".join(["include 'sac.gin'", *lines]))
    message = refusal(capsys, "far.gin")
    assert sorted(re.findall(r"^  (?:far.gin, line (\d+)|\S.*?): (.*)", message, re.M)) == sorted(
        (str(number), line) for number, line in enumerate(lines, 2)
    )
    assert message.count("error:") == 1
    assert "Did you mean evaluate?" in message


@pytest.mark.parametrize(
    ("file", "param", "message"),
    [
        ("sac.gin", "TrainerConfig.whole_replay_buffer_training=1", "only draw minibatches"),
        ("sac.gin", "TrainerConfig.mini_batch_length=1", "takes 2 of ALF's steps"),
        ("sac.gin", "Agent.optimizer=None", "critic_optimizer is left at None"),
        ("sac.gin", "Agent.optimizer=@Adam(parvi='svgd')", "Adam.parvi has no counterpart"),
        ("sac.gin", "OneStepTDLoss.gamma=0.9", "no effect.*TDLoss.gamma"),
        ("sac.gin", "TDLoss.gamma=[0.9, 0.8]", "one number"),
        ("sac.gin", "WIDTH=(3,)", "Nothing uses this macro. Did you mean WIDTHS"),
        ("sac.gin", "WIDTHS=%WIDTHS", "%WIDTHS -> %WIDTHS are defined by each other"),
        ("sac.gin", "q/CriticNetwork.action_fc_layer_params=(3,)", "can only be None"),
        ("sac.gin", "EncodingNetwork.fc_layer_params=(3,)", "can only be None"),
        ("sac.gin", "create_environment.env_name='Pendulum-v7'", "does not know"),
        ("sac.gin", "Td3Algorithm.policy_delay=3", "policy_delay=3.*never reads"),
        ("ppo.gin", "TrainerConfig.mini_batch_length=3", "must divide"),
        ("ppo.gin", "TrainerConfig.num_iterations=0", "a run that has an end"),
        ("ppo.gin", "TrainerConfig.clear_replay_buffer=False", "only from its last unroll"),
        (
            "ppo.gin",
            "TrainerConfig.data_transformer_ctor=[@RewardNormalizer, @RewardScaling]",
            "only come before",
        ),
        ("ac.gin", "TrainerConfig.algorithm_ctor=@PPOAlgorithm", "only have @PPOLoss"),
        ("ac.gin", "ActorCriticAlgorithm.optimizer=@Adam(1e-3)", "Name each argument"),
        ("ddpg.gin", "create_environment.env_name='CartPole-v0'", "DdpgAlgorithm cannot choose"),
        ("dqn.gin", "LinearScheduler.schedule=[(0, 1), (0.5, 0.5), (1, 0)]", "one straight line"),
        (
            "her.gin",
            "TrainerConfig.data_transformer_ctor=[@FrameStacker, @HindsightExperienceTransformer]",
            "stacked goals",
        ),
        ("ac.gin", "RewardClipping.minmax=(0, 1)", r"only be \(-x, x\)"),
        ("ac.gin", "TrainerConfig.mini_batch_size=9", "no effect"),
        ("ac.gin", "TrainerConfig.num_env_steps=96", "no effect.*num_iterations = 0"),
        ("breakout.gin", "create_environment.env_name='Breakout-v4'", "NoFrameskip id"),
        ("her.gin", "suite_robotics.load.concat_desired_goal=1", "Hindsight needs the goals"),
        ("off_policy.gin", "TrainerConfig.algorithm_ctor=None", "Choose an algorithm"),
    ],
)
def test_what_would_be_another_experiment_is_refused(capsys, file, param, message):
    assert re.search(message, refusal(capsys, file, param))


def test_no_value_of_any_setting_gives_a_traceback():
    odd = ["None", "'text'", "-1", "0", "1e999", "[]", "[[1]]", "{}", "@Odd", "@Adam(1)"]
    for name in TRAINED:
        for value in odd:
            for argument_index in range(2):
                settings = [
                    f"{owner}.{argument}={value}"
                    for owner, known in table.TABLE.items()
                    for argument in list(known)[argument_index::2]
                    if not re.search(
                        "algorithm_c|env_load_fn|env_name|network_c|_optimizer", argument
                    )
                ]
                with pytest.raises(InputError, match="cannot be translated"):
                    translate([f"{name}.gin"], settings, ImportFolders())


def test_python_is_never_run(capsys):
    Path("sac_conf.py").write_text("import alf\nopen('ran', 'w')")
    Path("includes.gin").write_text("include 'sac_conf.py'")
    for file in ("sac_conf.py", "includes.gin"):
        assert "never run as a program. If it is ALF's, make a gin file" in refusal(capsys, file)
    assert convert.main(["sac_conf.py"]) == 2
    assert not Path("ran").exists()


def test_our_files_and_alfs_are_kept_apart(capsys):
    Path("atari.gin").unlink()
    Path("game.gin").write_text("import alf\n" + FILES["breakout.gin"])
    assert "line 3: There is no file 'atari.gin' of ALF's" in refusal(capsys, "game.gin")
    assert convert.main(["ppo_cartpole.gin"]) == 2
    assert "read in our names already" in capsys.readouterr().err


def test_files_as_people_save_them(capsys):
    expected = read_settings(converted(capsys, "sac.gin"))
    (folder := Path("mes expériences")).mkdir()
    for name, encoding in (("sac.gin", "utf-8-sig"), ("off_policy.gin", "utf-16")):
        text = f"# l'été\n{FILES[name]}".rstrip().replace("\n", " \r\n")
        (folder / name).write_bytes(text.encode(encoding))
        Path(name).unlink()
    assert read_settings(converted(capsys, str(folder / "sac.gin"))) == expected


def test_the_manual_has_the_table_and_its_example_converts(capsys):
    page = (ROOT / "docs/alf.md").read_text()
    assert converted(capsys, "--list") in page
    example, result = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)[:2]
    Path("example.gin").write_text(example)
    assert set(result.splitlines()) - {"..."} <= set(converted(capsys, "example.gin").splitlines())
