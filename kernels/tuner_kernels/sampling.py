"""Which rows to check when a whole reference would cost too much."""

import torch

_EDGE = 128
_INNER = 256


def sampled_rows(count: int, device: torch.device) -> torch.Tensor:
    """Both ends, where masks and ragged tiles go wrong, and random rows between them."""
    ends = torch.cat([torch.arange(min(_EDGE, count)), torch.arange(max(count - _EDGE, 0), count)])
    return torch.cat([ends, torch.randint(count, (_INNER,))]).unique().to(device)
