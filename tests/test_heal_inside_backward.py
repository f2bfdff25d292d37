"""Healing's hooks are set aside for a backward pass, and must be back before anything is saved again."""

import contextlib

import pytest
import torch
from heal_support import healing, leaf

from gradsan.internals.nodes import has_saved_tensor_hooks


def overwritten_through_data(x):
    """The gradient of `exp`, after a write that PyTorch's own check misses."""
    y = x.exp()
    y.data.mul_(5)
    return torch.autograd.grad(y.sum(), x)[0]


def in_a_hook(action, **how):
    """What `action` returns in each of two nodes of one pass."""
    results = []
    x = leaf(3)
    for _ in range(2):
        x = x.sin()
        x.register_hook(lambda _: results.append(action()))
    torch.autograd.grad(x.sum(), x.grad_fn.next_functions[0][0].next_functions[0][0].variable, **how)
    assert len(results) == 2
    return results


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("grad_on", [torch.enable_grad, lambda: torch.inference_mode(False)])
def test_a_graph_made_in_a_hook_is_healed(grad_on, create_graph):
    x = leaf(2)

    def twice():
        with grad_on():
            return [overwritten_through_data(x), overwritten_through_data(x)]

    with healing():
        results = in_a_hook(twice, create_graph=create_graph)
    torch.testing.assert_close(results, [[x.detach().exp()] * 2] * 2)


def test_a_graph_that_compiled_code_makes_in_a_hook_is_healed():
    x = leaf(2)

    @torch.compile(backend="aot_eager")
    def exponential(x):
        with torch.enable_grad():
            return x.exp()

    def action():
        y = exponential(x)
        y.data.mul_(5)
        return torch.autograd.grad(y, x, torch.ones_like(x))[0]

    with healing():
        results = in_a_hook(action)
    torch.testing.assert_close(results, [x.detach().exp()] * 2)


def test_a_hook_may_use_transforms_and_hooks_of_its_own():
    x = leaf(2)

    def action():
        transformed = torch.func.grad(lambda each: each.exp().sum())(x.detach())
        with torch.autograd.graph.save_on_cpu(), torch.enable_grad():
            offloaded = overwritten_through_data(x)
        with torch.enable_grad():
            return [transformed, offloaded, overwritten_through_data(x)]

    with healing():
        results = in_a_hook(action)
    torch.testing.assert_close(results, [[x.detach().exp()] * 3] * 2)


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt])
def test_healing_goes_on_however_a_pass_ends(ending):
    def end():
        if ending is not None:
            raise ending

    x = leaf(2)
    with healing():
        with pytest.raises(ending) if ending else contextlib.nullcontext():
            in_a_hook(end)
        gradient = overwritten_through_data(x)
    torch.testing.assert_close(gradient, x.detach().exp())
    assert not has_saved_tensor_hooks()


def test_a_pass_runs_without_the_hooks_until_python_calls_torch():
    x = leaf(2)
    with healing():
        seen = in_a_hook(lambda: (has_saved_tensor_hooks(), x.dim(), has_saved_tensor_hooks()))
        assert has_saved_tensor_hooks()
    assert seen == [(False, 1, True)] * 2
