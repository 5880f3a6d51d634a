"""On any spaces, a run is the same on 1 and 2 workers and can be used; or it is refused at once."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from gymnasium import spaces
from hypothesis import Phase, event, example, given, settings
from hypothesis import strategies as st

from alf_ddp import InputError
from alf_ddp.algorithms import ActorCriticAlgorithm, DqnAlgorithm, PPOAlgorithm, SacAlgorithm
from alf_ddp.environments.nested_spaces import leaf_at, leaves
from tests.commands import assert_same_run, metrics
from tests.toys import convolutional, policy_of, toys, train_briefly
from tests.workers import in_workers

shapes = st.lists(st.sampled_from([1, 2, 3, 4, 9]), max_size=4).map(tuple)
BOUNDS = {
    "float16": (-1, 1),
    "float32": (-np.inf, np.inf),
    "float64": (0, 255),
    "uint8": (0, 255),
    "uint16": (0, 9),
    "uint64": (0, 3),
    "int8": (-2, 2),
    "int64": (-1, 300),
    "bool": (0, 1),
}


def box(shape, dtype):
    return spaces.Box(*BOUNDS[dtype], shape, dtype)


def categories(shape, start, dtype):
    counts = np.arange(np.prod(shape, dtype=int)).reshape(shape) % 3 + 1
    return spaces.MultiDiscrete(counts, dtype, start=np.full(shape, start))


discrete = st.builds(spaces.Discrete, st.integers(1, 4), start=st.integers(-2, 2))
multi = st.builds(
    categories, shapes.filter(len), st.integers(0, 2), st.sampled_from(["int64", "uint8"])
)
parts = st.one_of(
    st.builds(box, shapes, st.sampled_from(list(BOUNDS))),
    st.builds(box, shapes, st.sampled_from(["float32", "uint8"])),
    st.builds(spaces.MultiBinary, st.integers(1, 4) | shapes.filter(len)),
    discrete,
    multi,
    st.sampled_from([spaces.Text(3), spaces.Box(0, 1, (0,)), spaces.Dict(), spaces.Discrete(2)]),
)
observations = st.recursive(
    parts,
    lambda members: (
        st.lists(members, min_size=1, max_size=2).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from(["a", "é b", "c.d"]), members, min_size=1).map(
            spaces.Dict
        )
    ),
    max_leaves=3,
)
boxes = st.builds(box, shapes.filter(lambda x: len(x) < 3), st.sampled_from(["float16", "float64"]))
setups = st.one_of(
    st.tuples(st.sampled_from([PPOAlgorithm, convolutional(2)]), discrete | boxes | multi),
    st.tuples(st.sampled_from([DqnAlgorithm, SacAlgorithm]), discrete),
    st.tuples(st.just(SacAlgorithm), boxes),
    st.tuples(st.sampled_from([ActorCriticAlgorithm, SacAlgorithm]), observations),
)


@settings(max_examples=7, phases=[Phase.generate])
@given(observations, setups)
@example(
    spaces.Dict(a=box((), "uint64"), b=box((0,), "float32")), (DqnAlgorithm, spaces.Discrete(2))
)
def test_any_spaces_give_the_same_run_and_a_usable_policy_or_a_refusal(space, setup):
    ctor, actions = setup
    recipe, folder = toys(space, actions), Path(tempfile.mkdtemp(dir="."))
    options = {"dtype": "float64", "evaluate": True, "num_eval_episodes": 3, "record_steps": True}
    if ctor in (DqnAlgorithm, SacAlgorithm):
        options |= {"mini_batch_size": 5, "replay_buffer_length": 60}
    run = partial(train_briefly, recipe, ctor=ctor, **options)
    try:
        run(folder / "one")
    except InputError:
        event("refused")
        assert not list(folder.iterdir())
        return
    in_workers(partial(run, folder.resolve() / "two"), 2)
    assert_same_run(folder / "two", folder / "one", 1e-7)

    policy = policy_of(recipe, folder / "one", ctor)
    assert policy.evaluate(3).mean == metrics(folder / "one")[-1]["eval/average_return"]
    policy.export(folder / "policy.onnx")
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    space.seed(0)
    sample = space.sample()
    arrays = [np.asarray(leaf_at(sample, path), part.dtype)[None] for path, part in leaves(space)]
    inputs = {
        each.name: array.astype("float32") if array.dtype.kind == "f" else array
        for each, array in zip(session.get_inputs(), arrays, strict=True)
    }
    action, _ = policy.act(sample)
    assert actions.contains(action)
    np.testing.assert_allclose(session.run(None, inputs)[0][0], action, rtol=1e-2, atol=1e-3)
