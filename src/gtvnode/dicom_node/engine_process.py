"""Runs the engine in a process of its own, so that a crash, a hang or a lack of memory ends only that."""

import errno
import gc
import logging
import multiprocessing
import os
import signal
import threading
import warnings
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from gtvnode.config.settings import Settings
from gtvnode.dicom_node import logs
from gtvnode.dicom_node.extensions import Extensions

START_TIMEOUT_S = 600


class EngineFailure(Exception):
    def __init__(self, cause: str, disk_is_full: bool = False) -> None:
        super().__init__(cause, disk_is_full)
        self.cause, self.disk_is_full = cause, disk_is_full


class EngineProcess:
    """One thread calls it; any may stop it."""

    def __init__(self, settings: Settings, extensions: Extensions) -> None:
        self._settings = settings
        self._extensions = replace(extensions, keep_planning_object=None)
        self._process: BaseProcess | None = None
        self._is_stopped = False

    def load_model(self) -> str:
        """Starts the process if need be, and has it follow the model registry."""
        if self._is_stopped:
            raise EngineFailure("the node is stopping")
        if self._process is None or not self._process.is_alive():
            context = multiprocessing.get_context("spawn")
            self._pipe, far_end = context.Pipe()
            arguments = (far_end, self._settings, self._extensions)
            self._process = context.Process(target=_serve, args=arguments, name="engine")
            self._process.start()
            far_end.close()
        return str(self.call("load_model", timeout_s=START_TIMEOUT_S))

    def call(self, step: str, *arguments: object, timeout_s: float | None = None) -> Any:
        """Runs a method of EngineSteps."""
        timeout_s = timeout_s or self._settings.worker.timeout_s
        watchdog = threading.Timer(timeout_s, self._kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            self._pipe.send((step, arguments))
            answer = self._pipe.recv()
        except (EOFError, OSError):
            exit_code = self._kill()
            if watchdog.finished.wait(0.1):
                raise EngineFailure(f"the engine hung for {timeout_s:g} s") from None
            raise EngineFailure(_cause_of_death(exit_code)) from None
        finally:
            watchdog.cancel()
        if isinstance(answer, EngineFailure):
            if step != "load_model" and not answer.disk_is_full:
                self._kill()  # after an error on the GPU, only a new process works
            raise answer
        return answer

    def stop(self) -> None:
        self._is_stopped = True
        self._kill()

    def _kill(self) -> int | None:
        if self._process is None or self._process.pid is None:
            return None
        self._process.kill()
        self._process.join()
        return self._process.exitcode


def _cause_of_death(exit_code: int | None) -> str:
    if exit_code == -signal.SIGKILL:
        return "the engine was killed, probably for lack of memory"
    if exit_code and exit_code < 0:
        return f"the engine crashed ({signal.strsignal(-exit_code)})"
    return f"the engine exited with status {exit_code}"


def _serve(pipe: Connection, settings: Settings, extensions: Extensions) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the node decides when work stops
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(OSError):
        Path("/proc/self/comm").write_text("gtvnode-engine")
        Path("/proc/self/oom_score_adj").write_text("1000")  # the kernel takes this process first
    logging.disable()  # libraries quote attribute values
    warnings.simplefilter("ignore")

    steps = None
    with suppress(EOFError, ConnectionError):
        while True:
            step, arguments = pipe.recv()
            try:
                if steps is None:
                    from gtvnode.dicom_node.engine_steps import EngineSteps

                    steps = EngineSteps(settings, extensions)
                    steps.load_model()
                    gc.freeze()  # a full collection would walk all of torch in the middle of a job
                answer = getattr(steps, step)(*arguments)
            except MemoryError:
                answer = EngineFailure("the engine ran out of memory")
            except Exception as error:
                is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
                answer = EngineFailure(logs.describe(error), is_full)
            pipe.send(answer)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
