"""Compiles, for one GPU architecture, every kernel variant that the model launches. It needs no GPU.

Run as `python -m tests.compile_kernels 86`. Prints each variant's shared memory as JSON.
"""

import json
import sys
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from drone_ood.models.detectors import nms, nms_kernel
from drone_ood.models.heads.base import Branch
from drone_ood.models.heads.ceasc import CEASCHead
from drone_ood.models.heads.dense import DenseHead
from drone_ood.sparse import backend, kernels
from drone_ood.sparse.layout import Layout
from drone_ood.sparse.norm import Affine

POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


class RunCheckpoint:
    """Stands in for a kernel, and notes the variants that are launched."""

    def __init__(self, kernel, launches):
        self.kernel, self.launches = kernel, launches

    def __getitem__(self, grid):
        return self.record

    def record(self, *arguments, num_warps=4, num_stages=3, **named):
        values = dict(zip(self.kernel.arg_names, arguments, strict=False)) | named
        signature = {}
        for parameter in self.kernel.params:
            value = values[parameter.name]
            if parameter.is_constexpr or value is None:
                signature[parameter.name] = "constexpr"
            else:
                scalar = "fp32" if isinstance(value, float) else "i32"
                signature[parameter.name] = POINTERS[value.dtype] if torch.is_tensor(value) else scalar
        constants = {name: values[name] for name, kind in signature.items() if kind == "constexpr"}
        options = {"num_warps": num_warps, "num_stages": num_stages}
        self.launches[f"{self.kernel.__name__} {signature.values()} {constants}"] = (
            self.kernel,
            signature,
            constants,
            options,
        )


@torch.no_grad()
def launched_variants(widths):
    launches = {}
    backend.runs_kernels = lambda _: True
    torch.is_autocast_enabled = lambda *_: False  # it does not know the meta device
    for module in (kernels, nms_kernel):
        for name in [name for name in vars(module) if name.endswith("_kernel")]:
            setattr(module, name, RunCheckpoint(getattr(module, name), launches))
    branches = [Branch("class", 10), Branch("box", 68)]
    for width, dtype in product(widths, (torch.float32, torch.float16, torch.bfloat16)):
        sparse, dense = (kind(width, branches, depth=2).eval().to("meta") for kind in (CEASCHead, DenseHead))
        for conv in (*sparse.modules(), *dense.modules()):
            if isinstance(conv, torch.nn.Conv2d):
                conv.to(dtype)
        for side, sparse.crowded in product((8, 400), (False, True)):
            levels = [torch.empty(1, width, side, side, dtype=dtype, device="meta")]
            sparse(levels), dense(levels)
        layout, table = Layout.of(levels), torch.empty(1, width)
        Affine(table, table).take(layout.pack(levels), layout, torch.arange(2))
    nms.suppress(torch.zeros(1, 10, 6), 0.05, 0.6, 500)
    return launches


def main(architecture, *widths):
    shared = {}
    for name, (kernel, signature, constants, options) in launched_variants(widths).items():
        aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(signature.values()) if kind[0] == "*"}
        source = ASTSource(kernel, signature, constants, aligned)
        shared[name] = triton.compile(source, GPUTarget("cuda", architecture, 32), options).metadata.shared
    print(json.dumps(shared))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
