import os
import subprocess
import sys

SCRIPT = """
import numpy as np
from tallywood.kernels.cpu.threads import kernel

@kernel
def first(values):
    return values[0]

print(first(np.array([3])), first(np.array([2.5])), sum(first.stats.cache_hits.values()))
"""


def test_cached_code_is_reused_but_never_for_another_signature(tmp_path):
    def run():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, tmp_path / "script.py"]
        return subprocess.check_output(command, env=environment, text=True).split()

    (tmp_path / "script.py").write_text(SCRIPT)
    assert run() == ["3", "2.5", "0"]
    assert run() == ["3", "2.5", "2"]
    ours, theirs = tmp_path.rglob("*first*.nbc")
    ours.write_bytes(theirs.read_bytes())  # what two workers that race leave behind
    assert run() == ["3", "2.5", "1"]
