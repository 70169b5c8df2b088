"""Removes each wait of the CUDA path in turn, and fails unless the tests on the fake runtime notice.

    python tests/cuda/mutate_waits.py build/release

It works on copies: each changed file is compiled apart, and linked in front of the original.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ("coordinator", "device/cuda", "gradients", "transport", "transport/collective")
PROGRAM = "tests/cuda/cuda_tests"

# Each kind of wait, and what it becomes: the same operands, with no waiting.
WAITS = {
    r"(?<=[.>])WaitFor\(": "Record(), (",
    r"(?<=[.>])Synchronize\(\)": "Record()",
    r"(?<=[.>])(Wait|Finish)\(\)": "Done()",
    r"\bFinishAdds\(\);": ";",
    r"\bcuda(StreamWaitEvent|EventSynchronize|DeviceSynchronize)\([^()]*\)": "cudaSuccess",
}


def mutants():
    for path in sorted(path for folder in FOLDERS for path in (ROOT / "engine" / folder).glob("*.cc")):
        text = path.read_text()
        for pattern, replacement in WAITS.items():
            for wait in re.finditer(pattern, text):
                line = text.count("\n", 0, wait.start())
                name = f"{path.relative_to(ROOT)}:{line + 1}: {text.splitlines()[line].strip()}"
                yield name, path, text[: wait.start()] + replacement + text[wait.end() :]


def with_output(command, output):
    words = shlex.split(command)
    words[words.index("-o") + 1] = str(output)
    return words


def first_failure(program):
    """The name of the first test that fails, or None."""
    ended = subprocess.run([program, "--gtest_fail_fast"], capture_output=True, text=True, timeout=300)
    if ended.returncode == 0:
        return None
    failed = re.findall(r"\[  FAILED  \] ([\w/.]+)", ended.stdout)
    return failed[0] if failed else re.findall(r"\[ RUN      \] (\S+)", ended.stdout)[-1]


def main():
    build = Path(sys.argv[1]).resolve()
    compiles = {entry["file"]: entry["command"] for entry in json.loads((build / "compile_commands.json").read_text())}
    link = subprocess.check_output(["ninja", "-t", "commands", "-s", PROGRAM], cwd=build, text=True).split("&&")[1]
    if failure := first_failure(build / PROGRAM):
        sys.exit(f"{failure} fails with nothing removed")

    def attempt(mutant):
        name, path, text = mutant
        with tempfile.TemporaryDirectory() as folder:
            source, compiled, program = (Path(folder, file) for file in ("mutant.cc", "mutant.o", "tests"))
            source.write_text(text)
            command = with_output(compiles[str(path)].replace(str(path), str(source)), compiled)
            subprocess.run([*command, "-O0", "-w"], cwd=build, check=True)
            linker, *arguments = with_output(link, program)
            subprocess.run([linker, compiled, *arguments], cwd=build, check=True)
            failure = first_failure(program)
        print(f"{name}\n    {failure or 'NOT NOTICED'}", flush=True)
        return failure is not None

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        noticed = list(pool.map(attempt, mutants()))
    print(f"{sum(noticed)} of {len(noticed)} removals failed a test")
    sys.exit(0 if noticed and all(noticed) else 1)


if __name__ == "__main__":
    main()
