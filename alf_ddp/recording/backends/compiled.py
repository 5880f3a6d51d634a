"""Hands a tape to `torch.compile`, which fuses its kernels and on a GPU makes a CUDA graph."""

from collections.abc import Callable
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from alf_ddp.common.torch_internals import foreach_copy_, mark_static, schema, storage_id
from alf_ddp.recording.tape import Operation


def compile_tape(operations: list[Operation], outputs: list[Tensor]) -> Callable[[], None]:
    """Returns a function that runs all `operations` as compiled code, and writes `outputs`.

    Unlike the calls of `torch_kernels.bind`, it may round differently from Python.
    """
    graph = fx.Graph()
    inputs: list[Tensor] = []
    nodes: dict[int, fx.Node] = {}
    created = {each for operation in operations for each in operation.creates}

    def node_of(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [node_of(each) for each in value]
        if not isinstance(value, Tensor):
            return value
        if id(value) not in nodes:
            assert storage_id(value) not in created, "a tensor came from nowhere"
            with graph.inserting_before(first):
                nodes[id(value)] = graph.placeholder(f"input{len(inputs)}")
            inputs.append(value.detach())
        return nodes[id(value)]

    first = graph.call_function(int)  # a temporary node, before which the inputs are inserted
    for kernel, args, kwargs, results, *_ in operations:
        if kernel is torch.ops.aten.lift_fresh.default:
            continue
        options = {key: node_of(value) for key, value in kwargs.items()}
        node = graph.call_function(kernel, tuple(node_of(args)), options)
        returns = schema(kernel).returns
        is_one = len(returns) == 1 and isinstance(returns[0].type, torch.TensorType)
        for index, result in enumerate(results):
            if result is not None:
                nodes[id(result)] = node if is_one else graph.call_function(getitem, (node, index))
    computed = [tensor for tensor in outputs if storage_id(tensor) in created]
    graph.output(node_of(computed))
    graph.erase_node(first)

    for tensor in inputs:
        mark_static(tensor)  # otherwise a CUDA graph would copy the tensor in each call
    mode = "reduce-overhead" if computed[0].is_cuda else None
    function = torch.compile(fx.GraphModule(torch.nn.Module(), graph), mode=mode, dynamic=False)
    targets = [tensor.detach() for tensor in computed]

    @torch.no_grad()  # a change of the gradient mode would trigger another compilation
    def run() -> None:
        foreach_copy_(targets, function(*inputs))

    return run
