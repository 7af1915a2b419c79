"""A weight matrix, or a stack of them, in floating point or as int8 with a scale a row."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class Matrix(NamedTuple):
    values: Tensor  # [..., out, in]
    scale: Tensor | None = None  # [..., out], float32

    @staticmethod
    def named(tensors: Mapping[str, Tensor], name: str) -> "Matrix":
        return Matrix(tensors[name], tensors.get(f"{name}.scale"))

    def select(self, ids: Tensor) -> "Matrix":
        """The matrices of a stack at `ids`."""
        scale = None if self.scale is None else self.scale.index_select(0, ids)
        return Matrix(self.values.index_select(0, ids), scale)

    def apply(self, x: Tensor) -> Tensor:
        """[T, in] to [T, out], or for a stack [N, T, in] to [N, T, out]."""
        equation = "ti,oi->to" if self.values.dim() == 2 else "nti,noi->nto"
        if self.scale is None:
            return torch.einsum(equation, x, self.values)
        # Sums of unscaled integers can overflow float16, so that type multiplies in bfloat16.
        wide = torch.bfloat16 if x.dtype == torch.float16 else x.dtype
        product = torch.einsum(equation, x.to(wide), self.values.to(wide))
        return (product.float() * self.scale.unsqueeze(-2)).to(x.dtype)
