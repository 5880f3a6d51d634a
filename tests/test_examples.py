import re

import pytest

from alf_ddp.environments import create_environment
from alf_ddp.training import TrainerConfig, train
from tests.commands import ROOT, TRAIN, episodes, gin_flags, metrics, run, torchrun

EXAMPLES = ROOT / "examples"


def test_the_manuals_off_policy_algorithm_trains():
    page = (ROOT / "docs/writing-an-algorithm.md").read_text()
    names = {}
    exec(page.split("```python")[2].partition("```")[0].replace("@gin.configurable", ""), names)
    config = TrainerConfig(algorithm_ctor=names["SoftQLearning"], num_iterations=2, evaluate=True)
    train(config, create_environment("CartPole-v1"), "run", device="cpu")
    assert metrics("run")[-1]["updates"] == 8


def test_plain_module_reaches_the_same_loss_with_and_without_ddp():
    script = EXAMPLES / "plain_module.py"
    outputs = run(script), run(*torchrun(2), script)
    alone, together = (float(re.search(r"^loss (.*)", text, re.M)[1]) for text in outputs)
    assert together == pytest.approx(alone, abs=1e-9)
    assert alone < 0.5


def test_own_algorithm_learns_on_two_workers():
    run(EXAMPLES / "own_algorithm.py", "--num_workers", 2, "--root_dir", "run")
    assert episodes("run")[-30:, 2].mean() > 80  # a random policy gets 22


def test_own_environment_is_solved_on_two_workers():
    file = EXAMPLES / "own_environment.gin"
    run(*TRAIN, "--gin_file", file, "--num_workers", 2, "--root_dir", "run")
    assert metrics("run")[-1]["info/success"] > 0.95
    run(*TRAIN, *gin_flags("run/config.gin", "TrainerConfig.num_iterations=2"), "--root_dir=again")
    assert (episodes("again") == episodes("run")[: len(episodes("again"))]).all()
