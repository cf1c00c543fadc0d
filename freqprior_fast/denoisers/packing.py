"""The packed weights of one module, kept at fixed addresses from call to call."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from freqprior_fast.denoisers.reader import Reader, signature
from freqprior_fast.errors import UnsupportedError

Network = TypeVar("Network")


@contextmanager
def plain_mode(device: torch.device) -> Iterator[None]:
    """No gradients and no autocast, on `device`. Tensors made here stay writable after inference mode."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


class Packing(Generic[Network]):
    """`network` is the latest reading, and `key` changes whenever an earlier one stops being right."""

    def __init__(self, module: nn.Module, read: Callable[[Reader, Any], Network], kernels: bool) -> None:
        self.module: Any = getattr(module, "_orig_mod", module)  # torch.compile's wrapper
        self._read, self._kernels = read, kernels
        self._slots: list[Tensor] = []
        self._signature: object = None
        # Once a LoRA has been seen every weight is copied, so that no later one moves an address.
        self._own = False
        self.network: Network | None = None
        self.key = object()

    @property
    def bytes(self) -> int:
        return sum(slot.nbytes for slot in self._slots)

    def refresh(self, lora_scale: float = 1.0) -> Network:
        try:
            network = self._reread(lora_scale)
        except UnsupportedError:
            self._slots, self._signature, self.network, self.key = [], None, None, object()
            raise
        current = signature(network)
        if self.network is None or current != self._signature:
            self._signature, self.network, self.key = current, network, object()
        return self.network

    def _reread(self, lora_scale: float) -> Network:
        reader = Reader(self.module, self._slots, own=self._own, lora_scale=lora_scale)
        kind = reader.device.type
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):  # noqa: SIM102
            if torch.get_autocast_dtype(kind) != reader.dtype:
                reader.refuse(
                    self.module, f"is {reader.dtype} under autocast to {torch.get_autocast_dtype(kind)}"
                )
        if self._kernels and reader.dtype == torch.float64:
            raise UnsupportedError("the Triton kernels have no float64; pass backend='torch'")
        with plain_mode(reader.device):
            network = self._read(reader, self.module)
        if reader.found_lora and not self._own:
            self._own, self._slots, self.network = True, [], None
            del network, reader
            return self._reread(lora_scale)
        return network
