"""Compiles every kernel configuration for one GPU architecture and prints what each needs, as JSON.

A program of its own, because a process that has enabled Triton's interpreter cannot compile.
"""

import json
import re
import subprocess
import sys
import tempfile
from itertools import product

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fsdpqlora.kernels import cross_entropy, dequantize, dropout, matmul, rope, scales, swiglu

WEIGHT = {"codes": "*u8", "scales": "*fp32", "levels": "*fp32"}
NF4, HQQ = {"BITS": 4, "AFFINE": False}, [{"BITS": bits, "AFFINE": True} for bits in (2, 3, 4, 8)]
LLAMA_70B_UP_PROJ = (28672, 8192)
RAGGED = (200, 192)  # takes the masked branches


def configurations(architecture, everything):
    """Each kernel and each of the architecture's tiles in bf16 and NF4, or with `everything` in every format."""
    forms = [NF4, *HQQ * everything]
    pointers = {"codes": "*u8"} | dict.fromkeys(("table", "outer_scales", "offset", "out"), "*fp32")
    yield "scales", scales.scales_kernel, pointers, scales.CONSTANTS, {"enable_fp_fusion": False}
    for dtype in ("bf16", *("fp16", "fp32") * everything):
        yield from elementwise(dtype, forms)
    for dtype, form, (size, tiles) in product(
        ("bf16", *["fp16"] * everything), forms, matmul.TILES[architecture].items()
    ):
        shapes = [LLAMA_70B_UP_PROJ] + [RAGGED] * (everything and dtype == "bf16" and form is NF4)
        for shape, backward in product(shapes, (False, True)):
            yield (
                f"matmul {size} {dtype} {'NF4' if form is NF4 else form} {shape} backward={backward}",
                matmul.matmul_kernel,
                WEIGHT | {"x": f"*{dtype}", "out": f"*{dtype}"},
                matmul.constants(shape, backward, tiles) | form,
                {"num_warps": tiles.warps, "num_stages": tiles.stages},
            )


def elementwise(dtype, forms):
    types = dict.fromkeys(("x", "out", "gate", "up", "other", "cos", "sin", "logits"), f"*{dtype}") | WEIGHT
    types |= {"row_keys": "*i32", "column_keys": "*i32", "targets": "*i64", "losses": "*fp32"}
    types |= {"scale": "fp32", "cap": "fp32", "size": "i64"}
    for form in forms:
        yield f"dequantize {dtype} {form}", dequantize.dequantize_kernel, types, dequantize.CONSTANTS | form, {}
    yield f"dropout {dtype}", dropout.dropout_kernel, types, dropout.CONSTANTS, {}
    for switch in (False, True):
        yield f"swiglu {dtype} {switch}", swiglu.swiglu_kernel, types, swiglu.CONSTANTS | {"BACKWARD": switch}, {}
        yield f"rope {dtype} {switch}", rope.rope_kernel, types, rope.constants(64, 128, switch), {}
        constants = {"VOCABULARY": 128256, "TILE": cross_entropy.TILE, "CAPPED": switch}
        options = {"num_warps": cross_entropy.WARPS}
        yield f"cross_entropy {dtype} {switch}", cross_entropy.cross_entropy_kernel, types, constants, options


def compile_for(architecture, name, kernel, types, constants, options):
    signature = {each: "constexpr" if each in constants else types.get(each, "i32") for each in kernel.arg_names}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind.startswith("*")}
    is_amd = architecture.startswith("gfx")
    target = GPUTarget("hip", architecture, 64) if is_amd else GPUTarget("cuda", int(architecture[3:]), 32)
    compiled = triton.compile(ASTSource(kernel, signature, constants, aligned), target=target, options=options)
    needs = {"shared": compiled.metadata.shared} | (read_amd if is_amd else read_nvidia)(compiled.asm)
    if not is_amd and name.startswith("matmul large") and f"NF4 {LLAMA_70B_UP_PROJ}" in name:
        needs["ratio"] = instructions_per_matmul(compiled.asm["cubin"])
    return needs


def read_amd(code):
    spilled = int(re.search(r"\.private_segment_fixed_size: +(\d+)", code["amdgcn"])[1])
    return {"spilled": spilled, "tensor_cores": "v_mfma" in code["amdgcn"]}


def read_nvidia(code):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(code["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {"spilled": int(re.search(r"STACK:(\d+)", usage)[1]), "tensor_cores": "mma" in code["ptx"]}


def instructions_per_matmul(cubin):
    """In the main loop: the others, for each one that the tensor cores run."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output(
            [triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True, stderr=subprocess.DEVNULL
        )
    loops = re.findall(r"(?=^(\.L_x_\d+):(.*?)BRA[^\n]*`\(\1\))", listing, re.DOTALL | re.MULTILINE)
    body = max((body for _, body in loops), key=lambda body: body.count("MMA."))
    return len(re.findall(r"/\*[0-9a-f]{4,}\*/", body)) / body.count("MMA.") - 1


if __name__ == "__main__":
    chosen = configurations(sys.argv[1], everything=sys.argv[2:] == ["everything"])
    found = {name: compile_for(sys.argv[1], name, *rest) for name, *rest in chosen}
    print(json.dumps(found, indent=1))
