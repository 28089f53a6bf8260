"""Real processes that start in milliseconds.

A new interpreter spends eight seconds importing torch, Lightning and transformers. So these processes are
forked from a server that has imported them once, and so is every `python -m` that they start in turn.
Their ids, parents, signals and exit codes are real. `fresh=True` starts new interpreters instead.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import time
import traceback
from contextlib import chdir, suppress
from functools import cache, partial
from multiprocessing import forkserver
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
TIMEOUT = 400


class Process:
    """`python -m MODULE WORDS...` in a process group of its own, which is killed when the block ends."""

    def __init__(self, module, *words, env=None, cwd=ROOT, fresh=False):
        self._outputs = TemporaryDirectory()
        self._stdout, self._stderr = (Path(self._outputs.name, name) for name in ("stdout", "stderr"))
        self._stdout.touch()
        self._stderr.touch()
        start = partial(_exec if fresh else _run_as_main, [module, *map(str, words)], dict(env or os.environ))
        self._process = _server().Process(target=_lead_group, args=(start, cwd, self._stdout, self._stderr))
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.terminate()  # which lets torchrun end its workers, each in another group
        self._process.join(10)
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.join()
        self._outputs.cleanup()

    @property
    def output(self):
        return self._stdout.read_text() + self._stderr.read_text()

    def wait_until(self, condition):
        """Return once `condition()` holds. The process must still be running by then."""
        deadline = time.monotonic() + TIMEOUT
        while self._process.is_alive() and not condition():
            assert time.monotonic() < deadline, self.output
            time.sleep(0.005)
        assert self._process.is_alive(), self.output

    def wait(self):
        """Wait for this process and all that it started, and return its exit code and their output."""
        self._process.join(TIMEOUT)
        deadline = time.monotonic() + 60
        while self._process.is_alive() or _has_members(self.pid):
            assert time.monotonic() < deadline, f"A process is still running.\n{self.output}"
            time.sleep(0.02)
        return subprocess.CompletedProcess(
            [], self._process.exitcode, self._stdout.read_text(), self._stderr.read_text()
        )


def _has_members(group):
    import psutil

    for process in psutil.process_iter():
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


@cache
def _server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preloaded"])
    with chdir(ROOT):  # where the server finds that module
        forkserver.ensure_running()
    return context


def _lead_group(start, cwd, stdout, stderr):
    # A shell starts a background job, such as these tests, with Ctrl-C ignored, and children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.setsid()
    os.chdir(cwd)
    for descriptor, path in enumerate([os.devnull, stdout, stderr]):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), descriptor)
    start()


def _exec(command, env):
    os.execve(sys.executable, [sys.executable, "-m", *command], env)


class ForkingPopen(subprocess.Popen):
    """Runs `python -m` in the forked child, in place of a new interpreter."""

    def __init__(self, args, *others, **options):
        if not isinstance(args, str) and args[0] == sys.executable and "-m" in args[1:3]:
            command = list(args[args.index("-m") + 1 :])
            options["preexec_fn"] = partial(
                _in_place_of_exec, command, dict(options.get("env") or os.environ)
            )
        super().__init__(args, *others, **options)


def _in_place_of_exec(command, env):
    # `exec` would drop the parent's handlers, open files and locks.
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Popen returns once its pipe is closed, and the parent may signal at once, so the handlers go first.
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    gc.enable()
    _run_as_main(command, env)


def _run_as_main(command, env):
    """Run a module and end the process as the interpreter would."""
    os.environ.clear()
    os.environ.update(env)
    sys.argv, code = command, 0
    # New streams, since the parent's may hold text that it has yet to write.
    sys.stdout, sys.stderr = (os.fdopen(descriptor, "w", buffering=1, closefd=False) for descriptor in (1, 2))
    atexit._clear()
    try:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        traceback.print_exc()
        code = 1
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code if isinstance(code, int) else 1)
