"""Tunes PPO on CartPole with Optuna, which stops the trials that are behind the others.

pip install optuna
python examples/tune_ppo.py --trials 20 --steps 20000
"""

import argparse
import tempfile
from functools import partial

import optuna

from alf_ddp import train_from_gin
from alf_ddp.training import Callback, Run


class Prune(Callback):
    """For trials of one worker, which runs in this process. Others would get a copy of `trial`."""

    def __init__(self, trial: optuna.Trial) -> None:
        self._trial = trial

    def on_summary(self, run: Run, metrics: dict) -> None:
        if metrics["average_return"] is not None and not run.is_finished:
            self._trial.report(metrics["average_return"], run.env_steps)
            if self._trial.should_prune():
                run.stop()


def objective(steps: int, trial: optuna.Trial) -> float:
    settings = {
        "LinearSchedule.start": trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True),
        "PPOLoss.importance_ratio_clipping": trial.suggest_float("clipping", 0.1, 0.4),
        "TrainerConfig.num_env_steps": steps,
        "TrainerConfig.summary_interval": 5,
        "TrainerConfig.callbacks": [Prune(trial)],
    }
    with tempfile.TemporaryDirectory() as folder:
        result = train_from_gin("ppo_cartpole.gin", settings, folder)
    if result.stopped_by:
        raise optuna.TrialPruned
    return result.average_return


def main(arguments: list[str] | None = None) -> optuna.Study:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--steps", type=int, default=20_000, help="of each trial")
    flags = parser.parse_args(arguments)
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
    )
    study.optimize(partial(objective, flags.steps), flags.trials)
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    print(f"{len(pruned)} of {flags.trials} trials were pruned.")
    print(f"The best reached {study.best_value:.1f}, with {study.best_params}.")
    return study


if __name__ == "__main__":
    main()
