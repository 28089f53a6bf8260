import os
import platform
import subprocess
import sys

import pytest

from tests.retort.real_runs import ROOT

PAGE_FAULTS_OF_A_SECOND_BUFFER = """
import resource, retort.allocator
retort.allocator.keep_freed_memory()
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(100_000_000)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has this setting")
def test_freed_memory_is_reused_unless_the_user_has_set_the_allocator():
    command = [sys.executable, "-c", PAGE_FAULTS_OF_A_SECOND_BUFFER]
    ours, users = (
        int(subprocess.check_output(command, cwd=ROOT, env=os.environ | variables))
        for variables in ({}, {"MALLOC_MMAP_MAX_": "65536"})
    )
    assert ours < 10 < users
