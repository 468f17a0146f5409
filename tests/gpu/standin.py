"""Run Python on the GPU of standin.c, with a server that has none: standin.py 9.0 ARGUMENTS...

It takes a CUDA build of torch.
"""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from stoker._protocol import gpus

SOURCE = Path(__file__).with_suffix(".c")
# An A100 and an H100.
GPUS = {
    "8.0": gpus.Gpu(80, 108, 65536, 2048, 166912),
    "9.0": gpus.Gpu(90, 132, 65536, 2048, 232448),
}


def imported(*libraries):
    listed = subprocess.check_output(["nm", "-Du", *libraries], text=True)
    return set(re.findall(r"(?m) U (\w+)", listed))


def built(folder):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    used = imported(*torch.glob("lib/lib*_cuda.so"), *torch.glob("lib/lib*nvrtc.so"))
    used |= imported(torch / "lib/libtorch_python.so")
    used |= {"cuDeviceGet", "cuFuncSetAttribute"}
    # The layout of a device's properties is that of torch's own release of CUDA.
    includes = [torch.parent / "nvidia/cu13/include", gpus.triton_folder() / "include"]
    kinds = {
        "libcudart.so.standin": (r"(cuda|cublas)[A-Z]\w+|__cudaGetKernel", "-DRUNTIME"),
        "libcuda.so.1": (r"cu(?!File)[A-Z]\w+", "-DDRIVER"),
    }
    for name, (pattern, flag) in kinds.items():
        rest = (each for each in sorted(used) if re.fullmatch(pattern, each))
        lines = [f"__attribute__((weak)) int {each}(void) {{ return 0; }}" for each in rest]
        (others := folder / "others.c").write_text("\n".join(lines))
        flags = [flag, "-O2", "-w", "-shared", "-fPIC", "-falign-functions=16", "-Wl,-Bsymbolic"]
        flags += [f"-Wl,-soname,{name}", *(f"-I{each}" for each in includes)]
        subprocess.run(["gcc", *flags, SOURCE, others, "-o", folder / name], check=True)
    return " ".join(str(folder / name) for name in kinds)


def main(capability, *arguments):
    with tempfile.TemporaryDirectory() as place:
        given = {name: value for name, value in os.environ.items() if name[:7] != "STOKER_"}
        home = given["SERVER_HOME"] = f"{place}/server"
        serve = [sys.executable, "-m", "stoker", "serve", "--port", "0"]
        serve += [f"--gpu={each}" for each in GPUS]
        hidden = {"STOKER_HOME": home, "CUDA_VISIBLE_DEVICES": ""}
        with subprocess.Popen(serve, env=given | hidden, stdout=subprocess.PIPE) as server:
            try:
                given["LD_PRELOAD"] = built(Path(place))
                given["STANDIN_GPU"] = str(GPUS[capability])
                given["STOKER_SERVER"] = server.stdout.readline().split()[-1].decode()
                given["STOKER_HOME"] = f"{place}/client"
                return subprocess.run([sys.executable, *arguments], env=given).returncode
            finally:
                server.terminate()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
