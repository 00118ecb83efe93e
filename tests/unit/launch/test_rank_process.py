"""A process that Ray has started for a job."""

import signal
import subprocess
import sys

HANGS_AT_EXIT = """
import ctypes
from raynpu.launch.rank_process import limit_exit_time
limit_exit_time(1)
libc = ctypes.CDLL(None)
libc.__cxa_atexit(libc.pause, None, None)
"""


def test_a_process_that_hangs_in_a_librarys_destructor_is_killed():
    assert subprocess.run([sys.executable, "-c", HANGS_AT_EXIT], timeout=120).returncode == -signal.SIGALRM


def test_a_rank_imports_torch_only_once_its_variables_are_set():
    program = "import sys; sys.modules['torch'] = None; import raynpu.launch.local_rank"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr == ""
