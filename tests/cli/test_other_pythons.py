"""The command under the defaults of other systems and later Pythons."""

import subprocess
import sys

# macOS spawns its processes, and Linux has a fork server from Python 3.14. From 3.12 a dependency's bad escape
# is a SyntaxWarning, when it is first imported after an installer that compiles nothing.
PROGRAM = """
import multiprocessing, runpy, sys, warnings

def warn_on_import(event, arguments):
    if event == "import" and arguments[0] == "apricot":
        warnings.warn("invalid escape sequence", SyntaxWarning)

sys.addaudithook(warn_on_import)
multiprocessing.set_start_method("spawn")
runpy.run_module("thmm_ext", run_name="__main__", alter_sys=True)
"""


def test_a_command_warns_of_no_leaked_semaphores_and_no_bad_escapes(voices, tmp_path):
    arguments = ["train", voices, "-o", tmp_path / "m", "--model", "temporal-gmm", "--components", "2"]
    run = subprocess.run([sys.executable, "-c", PROGRAM, *arguments], capture_output=True, text=True)
    assert run.returncode == 0
    assert not [line for line in run.stderr.splitlines() if not line.startswith("thmm train ")]  # progress
