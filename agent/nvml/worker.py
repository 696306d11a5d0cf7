"""The child that holds the vendor library: one JSON request per line in, one reply per line out.

It has no policy and no state worth keeping, so the agent may kill it at any moment.
"""

import json
import os
import resource
import select
import signal
import sys
import threading
from contextlib import suppress

import pynvml

from agent.nvml import queries
from agent.nvml.queries.calls import describe
from agent.nvml.queries.events import relay


def serve(descriptor: int) -> None:
    with open(descriptor, "rb") as requests, open(descriptor, "wb", closefd=False) as replies:
        for line in requests:
            name, arguments = json.loads(line)
            try:
                reply = {"result": queries.BY_NAME[name](*arguments)}
            except pynvml.NVMLError as error:
                reply = {"error": describe(error), "code": error.value}
            except (OSError, UnicodeError, pynvml.NVMLLibraryMismatchError) as error:
                reply = {"error": str(error), "code": None}
            replies.write(json.dumps(reply).encode() + b"\n")
            replies.flush()


def exit_with_agent(descriptor: int) -> None:
    """A worker stuck in a call must not outlive a killed agent, and keep the driver in use."""
    hang_up = select.poll()
    hang_up.register(descriptor, select.POLLRDHUP)
    hang_up.poll()
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the agent's to handle
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crashing driver must not fill the disk
    channel = int(sys.argv[1])
    threading.Thread(target=exit_with_agent, args=(channel,), daemon=True).start()
    relay.open(int(sys.argv[2]))
    with suppress(ConnectionError):  # the agent went in the middle of a question
        serve(channel)
