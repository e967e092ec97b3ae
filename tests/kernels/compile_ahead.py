"""Compiles every kernel configuration for one GPU architecture and prints what each needs, as JSON.

A program of its own, because a process that has enabled Triton's interpreter cannot compile.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fsdpqlora.kernels import dequantize, matmul, scales

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
WEIGHT = {"codes": "*u8", "scales": "*fp32", "levels": "*fp32"}
FORMATS = [(4, False), (2, True), (3, True), (4, True), (8, True)]
LLAMA_70B_UP_PROJ = (28672, 8192)
RAGGED = (200, 192)  # takes the masked branches


def configurations():
    pointers = {"codes": "*u8"} | dict.fromkeys(("table", "outer_scales", "offset", "out"), "*fp32")
    yield "scales", scales.scales_kernel, pointers, scales.CONSTANTS, {"enable_fp_fusion": False}
    for (name, dtype), (bits, affine) in product(DTYPES.items(), FORMATS):
        pointers, form = WEIGHT | {"x": f"*{name}", "out": f"*{name}"}, {"BITS": bits, "AFFINE": affine}
        yield f"dequantize {name} {form}", dequantize.dequantize_kernel, pointers, dequantize.CONSTANTS | form, {}
        shapes = [LLAMA_70B_UP_PROJ] + [RAGGED] * (name == "bf16" and not affine)
        all_tiles = {matmul.choose_tiles(tokens, dtype) for tokens in range(1, 4096)}
        for tiles, shape, backward in product(all_tiles, shapes, (False, True)):
            yield (
                f"matmul {name} {form} {tiles} {shape} backward={backward}",
                matmul.matmul_kernel,
                pointers,
                matmul.constants(shape, backward, tiles) | form,
                {"num_warps": tiles.warps, "num_stages": tiles.stages},
            )


def compile_for(architecture, kernel, pointers, constants, options):
    signature = {name: "constexpr" if name in constants else pointers.get(name, "i32") for name in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(kernel.arg_names) if name in pointers}
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32), options=options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "shared": compiled.metadata.shared,
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "mma" in compiled.asm["ptx"],
    }


if __name__ == "__main__":
    print(json.dumps({name: compile_for(int(sys.argv[1]), *rest) for name, *rest in configurations()}, indent=1))
