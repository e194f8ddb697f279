"""The device of this folder's checks. CPU code has run before it comes, as in most programs."""

import torch

from shims import LaneShim
from shims.torch import register_device

torch.ones(1, requires_grad=True).backward()
lane = register_device(LaneShim())
