"""`nn.TransformerEncoder`, which takes another path when it is being compiled.

In evaluation, eager drops the padding at the ends of sequences and gives zeros there.
"""

from typing import Any

import torch

STOCK = torch.nn.TransformerEncoder.forward


def forward(
    self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Any:
    if src_key_padding_mask is None or mask is not None or not _drops_padding(self, src):
        return STOCK(self, src, mask, src_key_padding_mask, is_causal)
    padded = src_key_padding_mask != 0
    # Eager drops nothing if any sequence has a gap.
    dropped = (padded & (padded[:, :-1] <= padded[:, 1:]).all()).unsqueeze(-1)
    output = src.masked_fill(dropped, 0)
    for layer in self.layers:
        output = layer(
            output,
            src_mask=None,
            is_causal=is_causal is True,
            src_key_padding_mask=src_key_padding_mask,
        )
    output = output.masked_fill(dropped, 0)
    return output if self.norm is None else self.norm(output)


def _drops_padding(encoder: Any, src: torch.Tensor) -> bool:
    first = encoder.layers[0]
    return bool(
        getattr(encoder, "use_nested_tensor", False)
        and getattr(encoder, "mask_check", True)
        and not first.training
        and src.dim() == 3
        and torch.backends.mha.get_fastpath_enabled()
        and not torch.is_autocast_enabled()
        and not (
            torch.is_grad_enabled() and any(t.requires_grad for t in (src, *first.parameters()))
        )
    )
