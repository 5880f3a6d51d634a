"""The shapes that users give their loops, each stopped at some step and run again."""

import copy
import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import Subset

from alf_ddp import InputError, TrainingError
from alf_ddp.adaptive import AdaptiveDataIterator, AdaptiveDataParallel
from tests.adaptive import loops
from tests.adaptive.loops import learn, regression, rows
from tests.commands import ROOT


class Crash(Exception):
    pass


def with_a_peek_and_a_schedule_by_epoch(model, scheduler, step):
    data = AdaptiveDataIterator(rows(10), 4)
    held = iter(data)
    next(held)
    for _ in model.epochs(3):
        scheduler.step()
        for batch in data:
            step(batch)
        scheduler.step()


def with_two_iterators_made_in_each_epoch(model, scheduler, step):
    for _ in model.epochs(2):
        for count in (10, 7):
            for batch in AdaptiveDataIterator(rows(count), 4):
                step(batch)
            scheduler.step()


def with_a_plain_range(model, scheduler, step):
    data = AdaptiveDataIterator(rows(10), 4)
    for _ in range(3):
        for batch in data:
            step(batch)
        scheduler.step()
        model.save()


def with_a_subset_drawn_for_each_epoch(model, scheduler, step):
    for _ in model.epochs(3):
        for batch in AdaptiveDataIterator(Subset(rows(), torch.randperm(43)[:10]), 4):
            step([batch[0] + torch.rand(()), batch[1]])


def with_early_stopping_and_then_a_layer_thawed(model, scheduler, step):
    data = AdaptiveDataIterator(rows(8), 4)
    model.module[0].requires_grad_(False)
    for _ in model.epochs(9):
        for batch in data:
            step([batch[0], -batch[1]])
        break
    for epoch in model.epochs(5):
        if epoch == 1:
            model.module[0].requires_grad_(True)
        for batch in data:
            step(batch)


def with_a_limit_on_steps(model, scheduler, step):
    for batch in AdaptiveDataIterator(rows(10), 4, repeat=True):
        if model.steps >= 9:
            break
        step(batch)
        scheduler.step()


def with_evaluation_inside_and_two_phases(model, scheduler, step):
    data = AdaptiveDataIterator(rows(10), 4, local_bsz_bounds=(1, 3))
    for until in (1, 3):
        for _ in model.epochs(until):
            for batch in data:
                with torch.no_grad():
                    assert sum(len(each[0]) for each in data) == 10
                step(batch)
                scheduler.step()


def with_its_own_accumulation(model, scheduler, step):
    for _ in model.epochs(3):
        for batch in AdaptiveDataIterator(rows(12), 2, shuffle=False):
            if batch[2][0] % 4:
                step(batch, zero=False)
            else:
                model.zero_grad()
                model(batch[0]).mean().backward()


SCRIPTS = [value for name, value in list(globals().items()) if name.startswith("with_")]


def run(script, folder, crash=None):
    net, optimizer, _ = regression()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model = AdaptiveDataParallel(net, optimizer, scheduler, root_dir=folder, checkpoint_interval=1)
    first = model.steps

    def step(batch, zero=True):
        if model.steps == crash:
            raise Crash
        if zero:
            optimizer.zero_grad()
        (model(batch[0])[:, 0] - batch[1]).square().mean().backward()
        optimizer.step()

    script(model, scheduler, step)
    return first, net.state_dict()


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_stopped_at_any_step_ends_with_the_same_bits(script):
    _, expected = run(script, None)
    for crash in (2, 3, 4, 6, 8):
        with pytest.raises(Crash):
            run(script, "run", crash)
    first, weights = run(script, "run")
    assert first == 8
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    torch.testing.assert_close(run(script, "run")[1], expected, rtol=0, atol=0)


@pytest.mark.parametrize("partition", [False, True])
def test_a_group_that_a_skipped_epoch_added_comes_back_with_its_state(partition):
    def train(folder, epochs):
        net = regression()[0]
        optimizer = torch.optim.Adam(net[3].parameters())
        model = AdaptiveDataParallel(net, optimizer, root_dir=folder, partition_optimizer=partition)
        for epoch in model.epochs(epochs):
            if epoch == 1:
                optimizer.add_param_group({"params": list(net[0].parameters()), "lr": 0.1})
            for inputs, *_ in AdaptiveDataIterator(rows(8), 4):
                model.zero_grad()
                model(inputs).square().mean().backward()
                optimizer.step()
        return net.state_dict()

    train("run", 2)
    torch.testing.assert_close(train("run", 3), train(None, 3), rtol=0, atol=0)


def test_saving_just_before_a_break_saves():
    model = AdaptiveDataParallel(*(parts := regression()), root_dir="run")
    for batch in AdaptiveDataIterator(rows(), 4, repeat=True):
        if model.steps == 5:
            model.save()
            break
        learn(model, *parts[1:], *batch[:2])
    assert AdaptiveDataParallel(*regression(), root_dir="run").steps == 5


def test_a_signal_just_before_a_break_stops_the_next_loop():
    model = AdaptiveDataParallel(*(parts := regression()), root_dir="run")
    data = AdaptiveDataIterator(rows(), 4)
    for _ in data:
        signal.raise_signal(signal.SIGINT)
        break
    with pytest.raises(SystemExit, match="130"):
        [learn(model, *parts[1:], *batch[:2]) for batch in data]
    assert model.steps == 1


def test_registered_objects_come_back_also_when_a_start_does_not_ask_for_them():
    model = AdaptiveDataParallel(*regression(), root_dir="é run")
    average = model.register("average", nn.Linear(2, 2))
    model.register("best", {"score": 0.5, "at": torch.tensor([3])})
    model.save()
    AdaptiveDataParallel(*regression(), root_dir="é run").save()
    model = AdaptiveDataParallel(*regression(), root_dir="é run")
    assert model.register("best", {"score": 0, "new": 1}) == {"score": 0.5, "at": 3, "new": 1}
    assert torch.equal(model.register("average", nn.Linear(2, 2)).weight, average.weight)


def test_a_parameter_that_only_an_early_part_uses_keeps_its_gradient():
    weights = nn.ParameterList([torch.zeros(()) for _ in range(3)])
    optimizer = torch.optim.SGD(weights.parameters(), lr=1)
    AdaptiveDataParallel(weights, optimizer)
    for (index,) in AdaptiveDataIterator([0, 1], 2, shuffle=False, local_bsz_bounds=(1, 1)):
        optimizer.zero_grad()
        (weights[index] * (index + 1)).backward()
        optimizer.step()
    assert [each.item() for each in weights] == [-0.5, -1, 0]
    assert weights[2].grad is None


def test_weights_that_are_not_finite_leave_the_last_checkpoint_alone():
    net, optimizer, scheduler = regression()
    model = AdaptiveDataParallel(net, optimizer, scheduler, root_dir="run", num_checkpoints=1)
    model.save()
    learn(
        model, optimizer, scheduler, torch.full((1, 4), torch.nan).double(), torch.ones(1).double()
    )
    with pytest.raises(TrainingError, match=r"0\.weight is not finite"):
        model.save()
    assert AdaptiveDataParallel(*regression(), root_dir="run").module[0].weight.isfinite().all()


def test_closing_gives_back_the_optimizer_and_a_copy_is_the_model_alone():
    net, optimizer, scheduler = regression()
    step = optimizer.step
    model = AdaptiveDataParallel(net, optimizer, scheduler, partition_optimizer=True)
    learn(model, optimizer, scheduler, *rows()[:3][:2])
    assert optimizer.state_dict()["state"][0]["exp_avg"].shape == (9, 4)
    torch.save([scheduler.state_dict(), copy.deepcopy(model)], "copy.pt")
    model.close()
    assert (optimizer.step, type(scheduler)) == (step, torch.optim.lr_scheduler.MultiStepLR)
    with pytest.raises(InputError, match="closed"):
        model.save()


def test_a_checkpoint_of_the_first_format_resumes():
    shutil.copytree(ROOT / "tests/stored/adaptive-format-1", "run")
    weights = loops.adaptive_language_model()
    assert Path("seen-1-0.txt").read_text().startswith("1 7 ")
    torch.testing.assert_close(weights, loops.plain_language_model(), rtol=0, atol=1e-9)


def nested_training():
    AdaptiveDataParallel(*regression())
    list(zip(AdaptiveDataIterator(rows(), 4), AdaptiveDataIterator(rows(), 4), strict=True))


def training_on_eval():
    model = AdaptiveDataParallel(*(parts := regression()))
    for batch in AdaptiveDataIterator({"pretrain": rows()}, 4):
        learn(model, *parts[1:], *batch[:2])


def clearing_between_two_passes():
    model = AdaptiveDataParallel(*(parts := regression()))
    for batch in AdaptiveDataIterator(rows(), 4, local_bsz_bounds=(1, 2)):
        model(batch[0]).mean().backward()
        learn(model, *parts[1:], *batch[:2])


def resumed_with_one_loop_less():
    for peeks in (1, 0):
        model = AdaptiveDataParallel(*(parts := regression()), root_dir="run")
        data = AdaptiveDataIterator(rows(), 4)
        list(data if peeks else [])
        for batch in data:
            learn(model, *parts[1:], *batch[:2])


def resumed_with(*parts):
    AdaptiveDataParallel(*regression(), root_dir="run").save()
    AdaptiveDataParallel(*parts, root_dir="run")


def replaying(content):
    Path("sizes.json").write_text(content)
    AdaptiveDataParallel(*regression(), batch_sizes_from="sizes.json")
    list(AdaptiveDataIterator(rows(), 4, max_batch_size=8))


def in_a_trainers_folder():
    shutil.copytree(next(ROOT.glob("tests/stored/format-1/**/checkpoints")), "run/checkpoints")
    AdaptiveDataParallel(*regression(), root_dir="run")


LINEAR = nn.Linear(2, 2)
CHOICE = {"step": 0, "batch_size": 2, "base": 2, "noise_scale": None}


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (nested_training, "Another loop over training data"),
        (clearing_between_two_passes, "cleared between two backward passes"),
        (resumed_with_one_loop_less, "before it has come to the loop"),
        (training_on_eval, 'dataset named "train"'),
        (lambda: resumed_with(LINEAR, torch.optim.AdamW(LINEAR.parameters())), "do not fit"),
        (lambda: resumed_with(*regression(kind=torch.optim.SGD)), "of AdamW with Multi.* has SGD"),
        (in_a_trainers_folder, "another kind"),
        (lambda: AdaptiveDataParallel(LINEAR, regression()[1]), "that the model has not"),
        (
            lambda: AdaptiveDataParallel(*regression()[:2], regression()[2]),
            "of the optimizer given",
        ),
        (lambda: AdaptiveDataParallel(*regression(), root_dir=__file__), "It is a file"),
        (lambda: AdaptiveDataParallel(*regression(), device="gpu"), "not one of auto"),
        (lambda: AdaptiveDataParallel(*regression()).register("best", 0.5), "Register a dict"),
        (lambda: AdaptiveDataParallel(*regression()).register("a", {"b": {1}}), "a/b.* a set"),
        (lambda: AdaptiveDataParallel(*regression(), batch_sizes_from="."), "cannot be read"),
        (lambda: replaying("[]"), "no list of batch sizes"),
        (lambda: replaying('{"format_version": 2}'), "Upgrade"),
        (lambda: replaying(json.dumps({"format_version": 1, "choices": [CHOICE]})), "from 2 to 2"),
    ],
)
def test_bad_use_is_named(action, message):
    with pytest.raises(InputError, match=message):
        action()
