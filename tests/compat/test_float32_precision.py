"""TF32 is off inside `exact_float32`, and torch's switches are as they were after it."""

import pytest
import torch

from fastai_dist.compat.pytorch.float32_precision import get_float32_precision, set_float32_precision
from fastai_dist.compat.pytorch.torch_patches import exact_float32


@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.set_float32_matmul_precision('high'); torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    ],
)
def test_tf32_is_switched_off_and_back_whichever_switches_the_script_has_used(setting, request):
    default = get_float32_precision()
    request.addfinalizer(lambda: set_float32_precision(default))
    exec(setting)
    before = get_float32_precision()
    with exact_float32():
        assert set(get_float32_precision().values()) <= {"ieee", "highest", False}
        assert not torch.backends.cuda.matmul.allow_tf32  # raises if the old and the new switch disagree
    assert get_float32_precision() == before
