"""Recordings of an algorithm's rollout step and of its loss with its gradient.

With small networks, Python and autograd take longer than the arithmetic. Only the bundled
algorithms and networks are recorded, since only of those we know all that they depend on.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from alf_ddp.algorithms.learner import Learner, add_loss_summaries
from alf_ddp.algorithms.records import LossInfo
from alf_ddp.distributed.summaries import Summaries
from alf_ddp.nesting import map_tensors
from alf_ddp.recording.recorded import Recorded

Loss = tuple[LossInfo, int | None]

_METHODS = ("forward", "rollout_step", "train_step", "calc_loss")


def is_bundled(algorithm: nn.Module) -> bool:
    """Whether none of the user's code runs in its steps."""
    modules = list(algorithm.modules())
    code = [type(each) for each in [*modules, getattr(algorithm, "loss", algorithm)]]
    code += [getattr(each, name) for each in modules for name in _METHODS if hasattr(each, name)]
    packages = {str(getattr(each, "__module__", "")).partition(".")[0] for each in code}
    hooks = [each._backward_hooks for each in algorithm.parameters()]
    hooks += [v for each in modules for k, v in vars(each).items() if k.endswith("ward_hooks")]
    hooks += [v for each in modules for k, v in vars(each).items() if k.endswith("ward_pre_hooks")]
    hooks.append(nn.modules.module._has_any_global_hook())
    return packages <= {"alf_ddp", "torch"} and not any(hooks)


class Recordings:
    """With `lasting`, each `.grad` stays as it is until the next update, at the cost of a copy."""

    def __init__(self, learner: Learner, summaries: Summaries, compiles: bool, lasting: bool):
        self._lasting = lasting
        self._learner, self._summaries = learner, summaries
        self._trained = learner.trained
        self._acting = Recorded("rollout_step", compiles)
        self._learning = Recorded("train_step", compiles)

    def act(self, function: Callable[[Any], Any], now: Any) -> Any:
        """`function(now)`, in tensors of its own."""
        return map_tensors(Tensor.clone, self._call(self._acting, function, now))

    def differentiate(
        self,
        loss_of: Callable[[Any], Loss],
        batch: Any,
        key: Hashable,
        in_ddp: Callable[[Callable[[], Any]], Any] | None,
    ) -> tuple[LossInfo, int | None, Callable[[], None]]:
        """`loss_of(batch)`, and what stands in for its backward pass and reports its terms."""
        learner, trained = self._learner, self._trained

        def with_gradients(batch: Any) -> Any:
            info, count = loss_of(batch)
            terms = Summaries()
            with terms.diverted() as entries:
                add_loss_summaries(terms, info)
            return map_tensors(Tensor.detach, info), count, learner.gradients(info, count), entries

        def compute() -> list[Tensor]:
            """Gradients reach DDP's reducer only through the results of a decorated call."""
            results.extend(self._call(self._learning, with_gradients, batch, key))
            pairs = zip(trained, results[2], strict=True)
            return [parameter for parameter, gradient in pairs if gradient is not None]

        results: list[Any] = []
        used = in_ddp(compute) if in_ddp else compute()
        info, count, gradients, entries = results
        gradients = [gradient for gradient in gradients if gradient is not None]

        def backward() -> None:
            if in_ddp:
                torch.autograd.backward(used, gradients)
            else:
                for parameter, gradient in zip(used, gradients, strict=True):
                    parameter.grad = gradient.clone() if self._lasting else gradient
            for entry in entries:
                self._summaries.add_total(*entry)

        return info, count, backward

    def _call(
        self, recorded: Recorded, function: Callable[[Any], Any], argument: Any, key: Hashable = ()
    ) -> Any:
        result, entries = recorded(partial(self._with_summaries, function), argument, key)
        for entry in entries:
            self._summaries.add_total(*entry)
        return result

    def _with_summaries(self, function: Callable[[Any], Any], argument: Any) -> Any:
        with self._summaries.diverted() as entries:
            return function(argument), entries
