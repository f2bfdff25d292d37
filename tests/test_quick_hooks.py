"""Unpacking hides its own look at the version from the program's modes, and nothing else."""

import contextlib

import pytest
import torch
from heal_support import STALE, healing, leaf
from support import python, write
from torch.overrides import TorchFunctionMode

from gradsan.internals import quick_hooks


class Names(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.fixture(params=["this torch", "older torch"])
def either_unpack(request, monkeypatch):
    if request.param == "older torch":
        monkeypatch.setattr(quick_hooks, "_hide_next_call", None)


@pytest.mark.usefixtures("either_unpack")
@pytest.mark.parametrize("around", [contextlib.nullcontext, torch._C.DisableTorchFunction])
def test_a_mode_sees_the_call_after_an_unpack_and_none_inside_it(around):
    with healing():
        y = leaf(2).exp()
        node = y.grad_fn
        with Names() as names:
            with around():
                saved = node._saved_result
            saved.sin()
    assert names.seen == ["sin"]


@pytest.mark.usefixtures("either_unpack")
def test_an_unseen_write_still_raises():
    with healing():
        y = leaf(2).exp()
        with torch._C.DisableTorchFunction():
            y.add_(1)
        with pytest.raises(RuntimeError, match=STALE):
            y.sum().backward()


@pytest.mark.skipif(quick_hooks._hide_next_call is None, reason="this torch cannot hide a single call")
def test_an_interrupt_inside_an_unpack_hides_no_call_of_the_programs(monkeypatch):
    hide = quick_hooks._hide_next_call

    def hide_and_interrupt(on):
        hide(on)
        if on:
            raise KeyboardInterrupt

    with healing():
        y = leaf(2).exp()
        node = y.grad_fn
        monkeypatch.setattr(quick_hooks, "_hide_next_call", hide_and_interrupt)
        with Names() as names:
            with pytest.raises(KeyboardInterrupt):
                node._saved_result  # noqa: B018
            y.sin()
    assert names.seen == ["sin"]


def test_compiled_autograd_traces_an_unpack_without_a_warning(tmp_path):
    script = write(
        tmp_path,
        """
        import torch, torch._dynamo, gradsan
        x = torch.ones(3, requires_grad=True)
        with gradsan.watch(heal=True, audit_steps=0):
            loss = x.exp().sin().sum()
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                loss.backward()
        torch.testing.assert_close(x.grad, x.exp().cos() * x.exp())
        """,
    )
    result = python(tmp_path, script)
    assert result.status == 0
    assert "Dynamo does not know" not in result.err
