"""Replays a training step from a CUDA graph, since small models are bound by kernel launches."""

import copy
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor, Tensor]  # images, their labels, and their rows in the examples
Step = Callable[[Tensor, Tensor, Tensor], Tensor]  # a batch -> the loss, after one update
REHEARSALS = 2


def replayed(
    step: Step, batches: list[Batch], model: nn.Module, optimiser: torch.optim.Optimizer
) -> Step | None:
    """For batches of these sizes; None if the step waits for the GPU, which a graph cannot.

    The model and the optimiser are left as they were.
    """
    weights = copy.deepcopy(model.state_dict())
    moments = {key: copy.deepcopy(state) for key, state in optimiser.state.items()}
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        capturable = all(_rehearse(step, batch) for batch in batches)
    torch.cuda.synchronize()
    optimiser.zero_grad()

    graphs, pool = {}, torch.cuda.graph_pool_handle()
    for batch in batches if capturable else ():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, stream=stream):
            graphs[len(batch[0])] = graph, batch, step(*batch)

    model.load_state_dict(weights)
    for key, state in optimiser.state.items():
        for name, value in state.items():  # in place, as the graphs hold their addresses
            if key in moments:
                value.copy_(moments[key][name])
            else:
                value.zero_()

    def replay(*batch: Tensor) -> Tensor:
        graph, inputs, loss = graphs[len(batch[0])]
        for captured, new in zip(inputs, batch, strict=True):
            captured.copy_(new)
        graph.replay()
        return loss

    return replay if capturable else None


def _rehearse(step: Step, batch: Batch) -> bool:
    """Whatever is compiled, chosen or allocated on first use must be so before the capture."""
    for _ in range(REHEARSALS):
        step(*batch)
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that it is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        step(*batch)
    except RuntimeError:
        return False
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return True
