"""Ahead-of-time compilation for the GPUs that people use."""

import json
import os
import subprocess
import sys

import pytest

SHARED_KIB = {80: 163, 86: 99, 87: 163, 90: 227}


@pytest.mark.parametrize(
    ("architecture", "widths"),
    [
        (86, [512]),
        *(pytest.param(each, [64, 100, 128, 256, 512], marks=pytest.mark.acceptance) for each in SHARED_KIB),
    ],
)
def test_every_variant_fits_in_shared_memory(architecture, widths):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.compile_kernels", *map(str, [architecture, *widths])]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    shared = json.loads(output)
    kernels = {"conv_kernel", "finish_kernel", "chunk_moments_kernel", "merge_moments_kernel", "nms_kernel"}
    assert {variant.split()[0] for variant in shared} == kernels
    assert {name: size for name, size in shared.items() if size > SHARED_KIB[architecture] * 1024} == {}
