"""The training loop. Every worker runs it, and takes the same branches."""

from collections.abc import Callable

from alf_ddp.distributed.processes.signals import StopRequest
from alf_ddp.distributed.stop_vote import StopVote
from alf_ddp.engine.engine import Engine
from alf_ddp.errors import Interrupted, NotFinite
from alf_ddp.training.callbacks.callback import Metrics
from alf_ddp.training.callbacks.runner import CallbackRunner, Run
from alf_ddp.training.horizon import Horizon
from alf_ddp.training.reporting.evaluation import Evaluator
from alf_ddp.training.reporting.reporter import Reporter

_REPORT_SECONDS = 1


class Trainer:
    """Decides when to evaluate, to report and to save; its collaborators know how.

    Args:
        save: a function that writes a checkpoint.
        signals: notes the signals that this worker receives. `vote` shares them with the other
            workers.
    """

    def __init__(
        self,
        run: Run,
        horizon: Horizon,
        engine: Engine,
        reporter: Reporter,
        evaluator: Evaluator,
        callbacks: CallbackRunner,
        save: Callable[[], None],
        vote: StopVote,
        signals: StopRequest,
    ) -> None:
        self._run, self._horizon, self._engine = run, horizon, engine
        self._reporter, self._evaluator, self._callbacks = reporter, evaluator, callbacks
        self._save, self._vote, self._signals = save, vote, signals
        self._signal_number = 0  # as all workers know it
        self._save_is_owed = False
        self._last_report = 0.0
        self._is_undisturbed = False  # no code of the user's has run since the last iteration

    def train(self) -> None:
        """Up to the horizon, or until a callback stops the run or a signal reaches any worker."""
        run, reporter = self._run, self._reporter
        run.is_finished = self._horizon.is_reached(run.iteration)
        self._call_off_the_clock("on_start")
        if reporter.owes_evaluation:
            self._evaluate_and_report(saves=False)
            if run.is_finished and not reporter.owes_evaluation:
                self._save()
        while not (run.is_finished or self._signal_number):
            self._iterate()
            self._callbacks.call("on_iteration", run)
            self._is_undisturbed = not self._callbacks.has_users("on_iteration")
            saves = self._decide()
            self._evaluate_and_report(saves)
            if saves or run.is_finished or self._signal_number:
                self._save()
        run.is_finished &= not reporter.owes_evaluation
        self._call_off_the_clock("on_end")
        self._callbacks.close_together()
        if not run.is_finished:
            raise Interrupted(self._signal_number)

    def _iterate(self) -> None:
        run, horizon = self._run, self._horizon
        remaining, run.iteration = horizon.remaining(run.iteration), run.iteration + 1
        try:
            self._engine.iterate(horizon.progress(run.env_steps), remaining, self._is_undisturbed)
        except NotFinite as error:
            self._reporter.report(run.iteration)
            self._reporter.write(self._reporter.summary())
            raise NotFinite(
                f"In iteration {run.iteration}, {error}, so that update was not applied. Check the "
                "environment's observations and rewards, or lower the learning rate."
            ) from None
        run.is_finished = horizon.is_reached(run.iteration)

    def _decide(self) -> bool:
        """Shares any signal or stop request among all workers.

        Returns whether it is time to save.
        """
        iteration = self._run.iteration
        self._signal_number, saves = self._vote.vote(iteration, f"the end of iteration {iteration}")
        self._run.is_finished |= self._callbacks.stopped_by is not None
        saves, self._save_is_owed = saves or self._save_is_owed, False
        if self._engine.has_open_round:  # no checkpoint holds the unrolls of an open round
            self._save_is_owed, saves, self._signal_number = saves, False, 0
        return saves

    def _evaluate_and_report(self, saves: bool) -> None:
        run, reporter, config = self._run, self._reporter, self._run.config
        is_due = run.is_finished or reporter.owes_evaluation
        evaluates = config.evaluate and (is_due or run.iteration % config.eval_interval == 0)
        summarizes = is_due or evaluates or run.iteration % config.summary_interval == 0
        evaluation: Metrics = {}
        if evaluates and not self._signal_number:
            evaluation = self._evaluate(can_be_cut=not self._engine.has_open_round)
            if not evaluation:
                self._signal_number = self._vote.vote(run.iteration, "the evaluation")[0]
        reporter.owes_evaluation = evaluates and not evaluation
        is_late = self._vote.seconds - self._last_report > _REPORT_SECONDS
        if not (summarizes or saves or is_late or self._signal_number):
            return
        self._last_report, self._is_undisturbed = self._vote.seconds, False
        reporter.report(run.iteration)
        reporter.save_model(force=False)
        if reporter.owes_evaluation:
            return  # the resumed run that makes the evaluation will write this summary
        if summarizes:
            self._summarize(evaluation)
        # An uninterrupted run has no summary here, so callbacks must not see this one.
        elif self._signal_number:
            reporter.write(reporter.summary(is_interim=True))

    def _summarize(self, evaluation: Metrics) -> None:
        run, metrics = self._run, self._reporter.summary() | dict(evaluation)
        try:
            if evaluation:
                self._call_off_the_clock("on_evaluation", metrics)
            self._call_off_the_clock("on_summary", metrics)
            run.is_finished |= self._callbacks.stopped_by is not None
            if run.is_finished and run.config.evaluate and not evaluation:
                metrics |= self._evaluate(can_be_cut=False)  # or on_summary would come twice
                self._call_off_the_clock("on_evaluation", metrics)
        finally:
            self._reporter.write(metrics)

    def _evaluate(self, can_be_cut: bool) -> Metrics:
        """Empty if a signal has cut it short."""
        self._reporter.save_model(force=self._run.is_finished)  # in case the evaluation fails
        with self._reporter.off_the_clock():
            episodes = self._evaluator.evaluate(self._signals if can_be_cut else StopRequest())
        return self._reporter.evaluation_metrics(episodes) if episodes else {}

    def _call_off_the_clock(self, hook: str, *metrics: Metrics) -> None:
        with self._reporter.off_the_clock():
            self._callbacks.call(hook, self._run, *metrics)
