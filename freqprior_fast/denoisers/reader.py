"""Reading a user's module: recognise each layer exactly, fold its LoRAs, and pack its weights."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from freqprior_fast.denoisers.stock import is_library_code
from freqprior_fast.errors import UnsupportedError

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# The methods through which the supported layers compute.
_METHODS = {
    *("forward", "__call__", "_conv_forward", "gelu", "get_attention_scores", "decode", "_decode"),
    *("_operate_on_continuous_inputs", "_get_output_for_continuous_inputs", "_get_frame_indices"),
}


class Reader:
    """One reading of `root`. Every layer must be claimed by `take`, so an unknown one cannot be overlooked.

    Weights are written into `slots`, the buffers of the previous reading, so that a graph stays valid. A
    weight that is usable as it stands is shared with the module, unless `own` asks for a copy.
    """

    def __init__(self, root: nn.Module, slots: list[Tensor], *, own: bool, lora_scale: float = 1.0) -> None:
        self._root, self._slots, self._own, self._lora_scale = root, slots, own, lora_scale
        self._used = 0
        self._taken: set[nn.Module] = set()
        self._unpatched: set[type] = set()
        self.found_lora = False
        first = next(root.parameters())
        self.dtype, self.device = first.dtype, first.device
        self.exact = torch.promote_types(self.dtype, torch.float32)
        if self.dtype not in _DTYPES:
            self.refuse(root, f"holds {self.dtype} weights")
        if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
            self.refuse(root, "runs under a global forward hook")

    def refuse(self, module: object, reason: str) -> NoReturn:
        path = next((name for name, each in self._root.named_modules() if each is module), "")
        where = ".".join(filter(None, [type(self._root).__name__, path]))
        raise UnsupportedError(f"{where} {reason}, which the fused path does not model")

    def take(self, module: Any, *kinds: type, **expected: object) -> Any:
        """Claim `module`, which must be exactly one of `kinds`, unhooked, with the `expected` attributes."""
        if type(module) not in kinds:
            self.refuse(module, f"is a {type(module).__qualname__} in place of a {kinds[0].__name__}")
        if module._forward_hooks or module._forward_pre_hooks:
            self.refuse(module, "has a hook")
        self.check_code(module, module)
        attributes = module.__dict__
        for name, value in expected.items():
            if (found := attributes.get(name)) != value:
                self.refuse(module, f"has {name}={found!r}")
        self._taken.add(module)
        return module

    def take_whole(self, module: nn.Module) -> None:
        """Claim `module` and all its layers, which will run as they are, without the call's LoRA scale."""
        for layer in module.modules():
            if self._lora_scale != 1 and type(layer).__module__.startswith("peft."):
                self.refuse(layer, "has a LoRA with a per-call scale")
            for name, _ in layer.named_parameters(recurse=False):
                self.tensor(layer, name)
            self.take(layer, type(layer))

    def check_code(self, module: nn.Module, runner: object) -> None:
        """Refuse `module` if `runner`, itself or its processor, is patched or has a patched class."""
        kind = type(runner)
        if kind not in self._unpatched:
            for name in _METHODS:
                if hasattr(kind, name) and not is_library_code(getattr(kind, name)):
                    self.refuse(module, f"runs a patched {kind.__name__}.{name}")
            self._unpatched.add(kind)
        for name in vars(runner).keys() & _METHODS:
            # Removing an offload hook leaves the class's own method on the instance.
            if not hasattr(kind, name) or vars(runner)[name] != MethodType(getattr(kind, name), runner):
                self.refuse(module, f"has a hook or a replaced {name} method")

    def dropout(self, module: Any) -> None:
        if type(self.take(module, nn.Dropout, nn.Identity)) is nn.Dropout and module.training and module.p:
            self.refuse(module, "is live dropout (call .eval())")

    def tensor(self, module: nn.Module, name: str) -> Tensor:
        tensor = getattr(module, name)
        if type(tensor) not in (nn.Parameter, Tensor):
            self.refuse(module, f"has a {type(tensor).__name__} as its {name}")
        if tensor.dtype != self.dtype or tensor.device != self.device:
            self.refuse(module, f"has its {name} in {tensor.dtype} on {tensor.device}, unlike the rest")
        return tensor

    def affine(self, module: Any, *kinds: type, **expected: object) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of a linear layer or convolution, with its active LoRAs added in."""
        if type(module).__module__ == "peft.tuners.lora.layer":
            return self._fold(module, kinds, expected)
        if type(module) is not nn.Linear:
            ones = (1,) * len(getattr(module, "kernel_size", ()))
            expected = {"groups": 1, "dilation": ones, "padding_mode": "zeros", "stride": ones} | expected
        self.take(module, *kinds, **({} if type(module) is nn.Linear else expected))
        return self.tensor(module, "weight"), None if module.bias is None else self.tensor(module, "bias")

    def _fold(
        self, layer: Any, kinds: tuple[type, ...], expected: dict[str, object]
    ) -> tuple[Tensor, Tensor | None]:
        from peft.tuners import lora

        self.found_lora = True
        self.take(layer, lora.Linear, lora.Conv2d, lora.Conv3d)
        weight, bias = self.affine(layer.base_layer, *kinds, **expected)
        for part in layer.children():  # adapters that are not active have no effect
            self._taken.update(part.modules())
        if layer.merged and layer.disable_adapters:
            self.refuse(layer, "has a LoRA that is both fused and disabled")
        for name in [] if layer.merged or layer.disable_adapters else layer.active_adapters:
            if name not in layer.lora_A:
                continue
            if name in layer.lora_variant:
                self.refuse(layer, f"has a {type(layer.lora_variant[name]).__name__}")
            self.dropout(layer.lora_dropout[name])
            kind = type(layer.base_layer)
            down, up = self.take(layer.lora_A[name], kind), self.take(layer.lora_B[name], kind)
            scale = layer.scaling[name] * self._lora_scale
            left, right = (factor.weight.flatten(1).to(self.device, self.exact) for factor in (up, down))
            # The scale is a tensor after `enable_lora_hotswap`, and reading it would wait for the device.
            weight = torch.addmm(weight.flatten(1).to(self.exact), scale * left, right).view(weight.shape)
            if up.bias is not None:
                bias = scale * up.bias.to(self.exact) + (0 if bias is None else bias)
        return weight, bias

    def pack(self, tensor: Tensor) -> Tensor:
        """`tensor`, contiguous and rounded once to the model's dtype, at the address it had last time."""
        if isinstance(tensor, nn.Parameter) and tensor.is_contiguous() and not self._own:
            return tensor.detach()
        return self._slot(tensor.shape).copy_(tensor)

    def pack_joined(self, matrices: Sequence[Tensor], axis: int) -> Tensor:
        """`pack(torch.cat(matrices, axis))`, in one pass."""
        shape = list(matrices[0].shape)
        shape[axis] = sum(matrix.shape[axis] for matrix in matrices)
        return torch.cat(list(matrices), axis, out=self._slot(torch.Size(shape)))

    def _slot(self, shape: torch.Size) -> Tensor:
        slots, index = self._slots, self._used
        self._used += 1
        wanted = (shape, self.dtype, self.device)
        if index == len(slots) or (slots[index].shape, slots[index].dtype, slots[index].device) != wanted:
            slots[index : index + 1] = [torch.empty(shape, dtype=self.dtype, device=self.device)]
        return slots[index]

    def finish(self, *parts: nn.Module) -> None:
        """Refuse any layer under `parts` that was not claimed."""
        del self._slots[self._used :]
        pending = list(parts)
        while pending:
            module = pending.pop()
            if module not in self._taken:
                if type(module) not in _CONTAINERS:
                    self.refuse(module, f"is an extra {type(module).__name__}")
                self.take(module, *_CONTAINERS)
            pending.extend(child for child in module._modules.values() if child is not None)


def signature(node: object) -> object:
    """All that a graph bakes in about a tree of blocks: its structure, its numbers and its addresses."""
    if isinstance(node, Tensor):
        return node.data_ptr(), node.shape, node.dtype, node.device
    if isinstance(node, tuple):
        return tuple(map(signature, node))
    if is_dataclass(node):
        return type(node), *(signature(getattr(node, field.name)) for field in fields(node))
    return node
