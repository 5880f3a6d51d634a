"""The oracle is the plain optimizer, in one process, on the mean gradient."""

import copy
from functools import partial

import pytest
import torch
from gymnasium import spaces
from torch import nn, optim

from alf_ddp import InputError
from alf_ddp.algorithms import ActorCriticAlgorithm
from alf_ddp.distributed import PartitionedOptimizer, partitioned
from alf_ddp.distributed.collectives import rank, world_size
from alf_ddp.networks import ActorDistributionNetwork, ValueNetwork
from tests.workers import in_workers

KINDS = {name: getattr(optim, name) for name in partitioned._ELEMENTWISE} | {
    "SGD": partial(optim.SGD, momentum=0.9, nesterov=True),
    "Adagrad": partial(optim.Adagrad, initial_accumulator_value=0.3),
    "Adam": partial(optim.Adam, amsgrad=True),
    "RMSprop": partial(optim.RMSprop, centered=True, momentum=0.5),
}
MODES = ["averaged", "reduce_scatter", "wrapped late", "from a plain state"]


def make_parameters():
    torch.manual_seed(0)
    shapes = {"image": (2, 3, 2, 2), "scalar": (), "sometimes": (5,), "frozen": (7,), "late": (2,)}
    values = {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}
    values["image"] = values["image"].contiguous(memory_format=torch.channels_last)
    return {name: nn.Parameter(value, name != "frozen") for name, value in values.items()}


def set_gradients(parameters, step, workers, of):
    """The sum over the workers `of`, each of which has its own, divided by their number."""
    for index, (name, parameter) in enumerate(parameters.items()):
        for worker in of:
            unused = name == "sometimes" and (step % 3 == 0 or worker != workers - 1)
            if parameter.requires_grad and not unused:
                generator = torch.Generator().manual_seed(100 * step + 10 * index + worker)
                mine = torch.randn(parameter.shape, generator=generator).double() + parameter.data
                parameter.grad = mine / len(of) + (0 if parameter.grad is None else parameter.grad)


def fit(kind, workers, mode=None):
    """Groups, a schedule, clipping, absent gradients, and parameters unfrozen or added later."""
    parameters = make_parameters()
    late = parameters.pop("late")
    first, *rest = parameters.values()
    optimizer = KINDS[kind]([{"params": [first], "lr": 0.02}, {"params": rest}], lr=0.1)
    if mode in ("averaged", "reduce_scatter"):
        optimizer = PartitionedOptimizer(optimizer, reduce_scatter=mode == "reduce_scatter")
    scheduler, norms = optim.lr_scheduler.ExponentialLR(optimizer, 0.9), []
    for step in range(9):
        if step == 2 and mode == "wrapped late":
            optimizer = PartitionedOptimizer(optimizer)
        if step == 2 and mode == "from a plain state":
            saved = copy.deepcopy(optimizer.state_dict())
            optimizer = PartitionedOptimizer(
                KINDS[kind]([{"params": [first]}, {"params": rest}], lr=9)
            )
            optimizer.load_state_dict(saved)
            scheduler.optimizer = optimizer
        if step == 5:
            parameters["frozen"].requires_grad_()
        if step == 7 and kind != "Adagrad":  # which torch does not let grow
            parameters["late"] = late
            optimizer.add_param_group({"params": [late], "lr": 0.05})
        optimizer.zero_grad()
        of = [rank()] if mode == "reduce_scatter" else range(workers)
        set_gradients(parameters, step, workers, of)
        if isinstance(optimizer, PartitionedOptimizer):
            norms.append(optimizer.clip_grad_norm_(5.5))
        else:
            norms.append(nn.utils.clip_grad_norm_(parameters.values(), 5.5))
        optimizer.step()
        if step < 6:
            scheduler.step()
    return parameters, norms, optimizer.state_dict()["state"]


def fit_all():
    partitioned._BUCKET_BYTES = 200  # so that there are several
    return {(kind, mode): fit(kind, world_size(), mode) for kind in KINDS for mode in MODES}


@pytest.fixture(scope="module", params=[1, 3])
def results(request):
    return in_workers(fit_all, request.param)


@pytest.mark.parametrize("kind", KINDS)
def test_weights_norms_and_state_equal_the_plain_optimizers(results, kind):
    expected = fit(kind, len(results))
    assert max(expected[1]) > 5.5
    for seen in results:
        for mode in MODES:
            torch.testing.assert_close(
                seen[kind, mode],
                expected,
                rtol=0,
                atol=1e-9,
                msg=lambda m, mode=mode: f"{mode}: {m}",
            )


def share_of_the_state():
    """On the Atari networks, whose dense layers hold 95%, with one of those frozen."""
    layers = {"conv_layer_params": ((32, 8, 4), (64, 4, 2), (64, 3, 1)), "fc_layer_params": (512,)}
    module = ActorCriticAlgorithm(
        spaces.Box(0, 255, (4, 84, 84), "uint8"),
        spaces.Discrete(4),
        partial(ActorDistributionNetwork, **layers),
        partial(ValueNetwork, **layers),
    )
    plain = optim.Adam(module.parameters())
    ours = PartitionedOptimizer(optim.Adam(module.parameters()))
    for parameter in [*module.actor.parameters(), *module.critic.head.parameters()]:
        parameter.grad = torch.ones_like(parameter)
    ours.step(), plain.step()

    def size(optimizer):
        states = optimizer.state.values()
        return sum(x.untyped_storage().nbytes() for state in states for x in state.values())

    return (size(ours) + size(ours.local)) / size(plain)


@pytest.mark.parametrize("workers", [2, 3])
def test_each_worker_holds_an_equal_share_of_the_state(workers):
    assert in_workers(share_of_the_state, workers) == pytest.approx([1 / workers] * workers, 0.01)


@pytest.mark.parametrize("kind", [optim.Adafactor, optim.LBFGS, type("Mine", (optim.Adam,), {})])
def test_an_optimizer_not_known_to_be_elementwise_is_refused(kind):
    with pytest.raises(InputError, match=f"{kind.__name__} cannot be partitioned"):
        PartitionedOptimizer(kind(nn.Linear(2, 2).parameters()))


def test_a_skipped_step_a_moved_model_and_a_copy_train_as_with_the_plain_optimizer():
    def fit(wrap, clip):
        torch.manual_seed(0)
        model = nn.Linear(2, 1)
        optimizer = wrap(optim.Adam(model.parameters(), lr=0.1))
        model.double()
        for scale in (1, torch.nan, 2, 3):
            if scale == 3:
                model, optimizer = copy.deepcopy((model, optimizer))
            model.zero_grad()
            (scale * model(torch.ones(2).double())).backward()
            if clip(model, optimizer).isfinite():
                optimizer.step()
        return model.state_dict()

    ours = fit(
        partial(PartitionedOptimizer, reduce_scatter=True), lambda _, o: o.clip_grad_norm_(2)
    )
    plain = fit(lambda o: o, lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 2))
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-12)


def test_a_grad_scaler_is_refused_with_reduce_scatter_even_where_it_would_skip():
    model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu")
    optimizer = PartitionedOptimizer(optim.Adam(model.parameters()), reduce_scatter=True)
    scaler.scale(model(torch.tensor([torch.inf]))).backward()
    with pytest.raises(InputError, match="Turn off reduce_scatter"):
        scaler.step(optimizer)
