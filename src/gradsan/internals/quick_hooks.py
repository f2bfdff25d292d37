"""Saved-tensor hooks for the common save: an alias and its version. Every save passes here, so all is inline."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Sized
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradsan.internals.dynamo import never_compiled
from gradsan.internals.hook_stack import Hooks
from gradsan.internals.modes import unobserved

MOST_QUEUED = 20_000
_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_any_mode_is_on = torch._C._is_torch_function_mode_enabled
# Hides one call from the modes, more cheaply than `unobserved`. Torch 2.10 lacks it.
_hide_next_call: Any = getattr(torch._C, "_set_skip_next_torch_function", None)


def make(new_save: Callable[[], Any], queue: deque[Any], mode: Any, writes: Sized, careful: Hooks) -> Hooks:
    """Each save goes into `queue`, weakly. The `careful` pair takes over, unobserved, wherever there is more to do:
    outside a call that `mode` handles, during `writes`, for subclasses, with a full queue, or after any change."""
    pack_carefully, unpack_carefully = careful
    reference, enqueue = weakref.ref, queue.append

    @never_compiled
    def pack(tensor: Tensor) -> Any:
        if writes or _any_mode_is_on() or type(tensor) not in _PLAIN or len(queue) > MOST_QUEUED:
            with unobserved():
                return pack_carefully(tensor)
        save = new_save()
        save.tensor = tensor.detach()
        save.version = tensor._version
        save.tag = mode.latest
        save.is_ordinary = True
        whole = tensor._base
        if whole is None:
            whole = tensor
        save.is_weight = whole.is_leaf and whole.requires_grad
        enqueue(reference(save))
        return save

    @never_compiled
    def unpack(save: Any) -> Tensor:
        if is_dynamo_compiling():  # compiled autograd traces this hook, and would warn of a builtin that it cannot
            return unpack_guarded(save)
        if save.is_ordinary:
            tensor = save.tensor
            try:
                _hide_next_call(True)
                if tensor._version == save.version:
                    return tensor
            except BaseException:  # Ctrl-C came between the two, and the call to be hidden would be the program's
                _hide_next_call(False)
                raise
        with unobserved():
            return unpack_carefully(save)

    @never_compiled
    def unpack_guarded(save: Any) -> Tensor:
        guard = unobserved()
        try:
            guard.__enter__()  # `with` takes twice as long
            tensor = save.tensor
            if save.is_ordinary and tensor._version == save.version:
                return tensor
            return unpack_carefully(save)
        finally:
            guard.__exit__(None, None, None)

    return pack, unpack if _hide_next_call else unpack_guarded
