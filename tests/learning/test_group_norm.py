import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

CODE = """
import torch
from fedflower.learning.models.group_norm import group_norm

torch.manual_seed(0)
# A channel to a group; several tiles of pixels, the last one partial; the widest group.
for shape, groups in [((2, 32, 5, 7), 32), ((2, 32, 17, 17), 4), ((1, 128, 3, 3), 2)]:
    x, dy = torch.randn(shape).add(1).requires_grad_(), torch.randn(shape)
    weight, bias = (torch.randn(shape[1], requires_grad=True) for _ in range(2))
    ys = [f(x, groups, weight, bias, 1e-5) for f in (group_norm, torch.nn.functional.group_norm)]
    ours, theirs = ((y, *torch.autograd.grad(y, (x, weight, bias), dy)) for y in ys)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
"""


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="no Triton")
def test_the_kernels_agree_with_torch_in_tritons_interpreter():
    # Triton reads the switch on import, so it needs a process of its own.
    environment, root = os.environ | {"TRITON_INTERPRET": "1"}, Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", CODE], check=True, env=environment, cwd=root)
