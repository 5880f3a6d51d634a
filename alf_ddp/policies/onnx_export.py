"""Writes a policy as one ONNX file, with a batch dimension of any size."""

import copy
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from alf_ddp.algorithms.base import initial_state
from alf_ddp.algorithms.needed_parts import with_zeros
from alf_ddp.common.torch_internals import tree_flatten_with_path, tree_leaves, tree_map_only
from alf_ddp.environments.action_masks import KEY as MASK_KEY
from alf_ddp.environments.action_masks import has_mask_key
from alf_ddp.environments.nested_spaces import Path as PartPath
from alf_ddp.environments.nested_spaces import example_batch, leaves
from alf_ddp.errors import InputError, describe, import_extra, printable
from alf_ddp.policies.acting import Acting
from alf_ddp.recording.tape import without_validation
from alf_ddp.storage.outputs import output_file

FORMAT_VERSION = 1

_EXAMPLE_ROWS = 2  # with 1, torch would fix the batch at that size
_OPSET = 18


class _Flat(nn.Module):
    """`Acting` on a flat list of tensors: the observation's, any action mask, and the state's."""

    def __init__(
        self, acting: Acting, space: Space[Any], parts: Sequence[PartPath], state: Any
    ) -> None:
        super().__init__()
        self.acting, self._space, self._parts = acting, space, parts
        self._state = tree_map_only(Tensor, lambda _: 0, state)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(inputs)
        given = {part: next(remaining) for part in self._parts}
        observation = with_zeros(given, self._space, torch.float32)
        mask = None
        if self.acting.layout:
            mask = observation[MASK_KEY] if has_mask_key(self._space) else next(remaining)
        state = tree_map_only(int, lambda _: next(remaining), self._state)
        action, state = self.acting(observation, mask, state)
        # Cloned, because an output that is an input unchanged would take the input's name.
        return *tree_leaves(action), *(x.clone() for x in tree_leaves(state) if x is not None)


def export_onnx(acting: Acting, space: Space[Any], parts: Sequence[PartPath], path: Path) -> str:
    """Exports the policy in float32, because onnxruntime has no float64 convolution.

    Args:
        parts: those of `space` that become inputs, in its order.
    """
    import_extra("onnxscript", "Export", "onnx")
    acting = copy.deepcopy(acting).requires_grad_(False).float().eval()
    state = initial_state(acting.algorithm, _EXAMPLE_ROWS)
    observation = {
        _name("observation", keys): example_batch(leaf, _EXAMPLE_ROWS)
        for keys, leaf in leaves(space)
        if keys in parts
    }
    if acting.layout and not has_mask_key(space):
        observation[MASK_KEY] = torch.ones(_EXAMPLE_ROWS, acting.layout.size, dtype=torch.bool)
    states = {
        _name("state", map(_key, keys)): leaf.detach().clone()
        for keys, leaf in tree_flatten_with_path(state)[0]
        if leaf is not None
    }
    inputs = observation | states
    actions = [_name("action", keys) for keys, _ in leaves(acting.action_space)]
    with output_file(path, [".onnx"]) as partial:
        try:
            with _quietly(), without_validation():
                program = torch.onnx.export(
                    _Flat(acting, space, parts, state).eval(),
                    tuple(inputs.values()),
                    input_names=list(inputs),
                    output_names=[*actions, *(f"next_{name}" for name in states)],
                    dynamic_shapes=(tuple({0: "batch"} for _ in inputs),),
                    opset_version=_OPSET,
                    dynamo=True,
                    verbose=False,
                )
            assert program is not None
        except Exception as error:
            cause = describe(error.__cause__ or error).splitlines()[0]
            raise InputError(
                f"torch cannot export this policy ({cause}). Write its predict_step and networks "
                "in torch operations, without branches on the data."
            ) from error
        model = program.model_proto
        _strip_notes(model.graph)
        model.metadata_props.add(key="alf_ddp_format_version", value=str(FORMAT_VERSION))
        partial.write_bytes(model.SerializeToString())
    return _signature(model.graph)


def _name(stem: str, keys: Any) -> str:
    return ".".join([stem, *map(str, keys)])


def _key(entry: Any) -> Any:
    return next(getattr(entry, field) for field in ("key", "idx", "name") if hasattr(entry, field))


def _strip_notes(graph: Any) -> None:
    """torch notes each node's source, with the paths of the exporting machine."""
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del item.metadata_props[:]


def _signature(graph: Any) -> str:
    helper = import_extra("onnx.helper", "Export", "onnx")
    lines = []
    for kind, values in (("input ", graph.input), ("output", graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            shape = ", ".join(str(d.dim_param or d.dim_value) for d in tensor.shape.dim)
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            lines.append(f"{kind} {printable(value.name)}: {dtype} [{shape}]")
    return "\n".join(lines)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and of packages that we do not use."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(),
            redirect_stderr(quiet := io.StringIO()),
            redirect_stdout(quiet),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
