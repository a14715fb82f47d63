"""Compiles every CUDA kernel with NVRTC, for the oldest and a recent card. Needs no GPU."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from pkgutil import resolve_name

from cuda.bindings import nvrtc

from tallywood.kernels.cuda_source import OPTIONS, assemble


def variants(text):
    """Every combination of a file's `// VARIANTS NAME=a,b` lines. `module:name` is a formula."""
    choices = {
        name: [resolve_name(value) if ":" in value else value for value in values.split(",")]
        for line in re.findall(r"^// VARIANTS (.*)", text, re.MULTILINE)
        for name, values in (choice.split("=") for choice in line.split())
    }
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def errors(job):
    file, defines, architecture = job
    _, program = nvrtc.nvrtcCreateProgram(assemble(file, **defines).encode(), b"k.cu", 0, [], [])
    options = [option.encode() for option in (*OPTIONS, f"-arch={architecture}")]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    return "" if status == nvrtc.nvrtcResult.NVRTC_SUCCESS else f"{job}\n{log[:-1].decode()}"


def main():
    jobs = [
        (path.stem, defines, architecture)
        for path in sorted((Path(__file__).parents[1] / "kernels/cuda").glob("*.cu"))
        if path.stem in sys.argv[1:] or not sys.argv[1:]
        for defines in variants(path.read_text())
        for architecture in ("sm_75", "sm_90")
    ]
    with ThreadPoolExecutor(2) as pool:
        failures = [message for message in pool.map(errors, jobs) if message]
    print(*failures, f"Compiled {len(jobs) - len(failures)} of {len(jobs)} kernel builds", sep="\n")
    return bool(failures) or not jobs


if __name__ == "__main__":
    sys.exit(main())
