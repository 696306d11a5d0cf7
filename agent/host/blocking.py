"""Keeps slow host calls off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# Starting a thread costs more than most of the calls do, so a few wait for the next one.
_MAX_IDLE = 3
_idle: list[SimpleQueue[Callable[[], None]]] = []


async def off_loop(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Like `anyio.to_thread`, but on a daemon thread: a read stuck in the driver must not delay exit."""
    future: Future[T] = Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_take_calls, args=(inbox,), name="off-loop", daemon=True).start()
    inbox.put(work)
    return await asyncio.wrap_future(future)


def _take_calls(inbox: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        inbox.get()()
        if len(_idle) >= _MAX_IDLE:
            return
        _idle.append(inbox)


async def poll_off_loop(condition: Callable[[], object], seconds: float) -> None:
    """Returns once the condition holds. The event loop sleeps on meanwhile, which costs much less."""
    given_up = threading.Event()

    def poll() -> None:
        while not (given_up.wait(seconds) or condition()):
            pass

    try:
        await off_loop(poll)
    finally:
        given_up.set()
