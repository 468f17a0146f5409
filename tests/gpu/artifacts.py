"""Reading a variant for a GPU: its cubins, and what its host code gives each of them."""

import ast
import hashlib
import re
import struct
import subprocess
import tempfile
import textwrap
from typing import NamedTuple

from stoker._protocol import gpus

BYTES = {"CUdeviceptr": 8, "int64_t": 8, "double": 8, "int32_t": 4, "float": 4, "int": 4, "bool": 1}
HEADER = 64


class Launch(NamedTuple):
    name: str
    # The file that its cubin was taken from, which is named by a digest.
    file: str
    # The size of each argument.
    arguments: list[int]
    threads: int
    shared: int
    # Triton's source, the type of each parameter, and the values of those that are compiled in.
    source: str
    signature: dict[str, str]
    constants: dict[str, int]


def launches(code):
    images = re.findall(r'STOKER_IMAGE\((\w+), "(.+?)"\)  // (.*)', code)
    images = {symbol: (file, ast.literal_eval(config)) for symbol, file, config in images}
    for function in re.findall(r"(?ms)^static [^\n]*void call_\w+\(.*?^\}$", code):

        def part(pattern, text=function):
            return re.search(pattern, text, re.DOTALL)

        symbol, name = part(r'loadKernel\((\w+), "(\w+)"').groups()
        given = re.findall(r"&(\w+)", part(r"kernel_args_\[\] = \{(.*?)\}")[1])
        warps, shared = map(int, part(r"grid_2, (\d+), (\d+), kernel_args_").groups())
        signature, constants = (
            ast.literal_eval(part(rf"'{field}': (\{{.*?\}})")[1])
            for field in ("signature", "constants")
        )
        source = textwrap.dedent(part(r"\n( *@triton.*)''', device_str")[1])
        yield Launch(
            name,
            images[symbol][0],
            [BYTES[part(rf"(\w+) {variable}\b")[1]] for variable in given],
            32 * warps,
            shared,
            re.sub(r"(?ms)^@triton_heuristics.*?^\)$", "", source),
            signature,
            constants | images[symbol][1],
        )


def size_of(header):
    """An ELF file ends with one of its two tables."""
    *starts, _, _, program, programs, section, sections = struct.unpack("<QQIHHHHH", header[32:62])
    return max(starts[0] + program * programs, starts[1] + section * sections)


def file_of(image):
    return f"{hashlib.sha256(image).hexdigest()[:16]}.cubin"


def cubins(library):
    """Those that lie in the library itself, by their files."""
    # 190 is NVIDIA's number for a machine.
    starts = (found.start() for found in re.finditer(rb"(?s)\x7fELF.{14}\xbe\0", library))
    images = (library[at : at + size_of(library[at : at + HEADER])] for at in starts)
    return {file_of(image): image for image in images}


def dumped(image):
    """In the words of NVIDIA's own tool."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(image)
        file.flush()
        command = [gpus.triton_folder() / "bin/cuobjdump", "-elf", file.name]
        return subprocess.check_output(command, text=True, errors="replace", env={})


def assert_launchable(code, library, gpu):
    """Gives the number of kernels."""
    images, found = cubins(library), list(launches(code))
    called = set(re.findall(r"(?m)^ +call_(\w+)\(", code))
    assert called == {launch.name for launch in found}
    for launch in found:
        dump = dumped(images[launch.file])
        assert re.search(r"\bsm=(\d+)", dump)[1] == str(gpu.capability)
        assert f"\n.nv.info.{launch.name}\n" in dump
        parameters = re.findall(r"Ordinal : (\w+)\s+Offset +: \w+\s+Size +: (\w+)", dump)
        sizes = sorted((int(place, 16), int(size, 16)) for place, size in parameters)
        assert sizes == list(enumerate(launch.arguments)), launch.name
        assert int(re.search(r"REQNTID\n.*\n\s*Value:\s*(\w+)", dump)[1], 16) == launch.threads
        assert launch.shared <= gpu.shared
    return len(found)
