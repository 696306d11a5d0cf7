"""This module acts on what is written to the `bind` and `unbind` files of a node's PCI drivers.

Those files are FIFOs. So a write returns at once and never fails, but a refused one has no effect. While
an unbind waits, nobody reads them, and each further write hangs.
"""

import os
import re
import select
import time
from contextlib import ExitStack, suppress
from itertools import count

from agent.sim.driver.lifecycle import DriverEditor
from agent.sim.hardware import resets
from agent.sim.host import devnodes, kernel, kmsg, sysfs, vfio
from agent.sim.state import Gpu
from agent.sim.store import StateCache, StateStore

_POLL_SECONDS = 0.02
_ADDRESS = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


def serve(store: StateStore) -> None:
    cache, drivers = StateCache(store), store.root / vfio.DRIVERS.lstrip("/")
    former = ExitStack()
    while True:
        loaded = vfio.loaded_drivers(cache.current())
        with ExitStack() as opened, suppress(FileNotFoundError):
            files = {}
            for name, driver in ((name, driver) for name in vfio.CONTROLS for driver in loaded):
                files[name, driver] = os.open(drivers / driver / name, os.O_RDWR | os.O_NONBLOCK)
                opened.callback(os.close, files[name, driver])
            former.close()
            while True:
                is_outdated = loaded != vfio.loaded_drivers(cache.current())
                ready = select.select(files.values(), [], [], 0 if is_outdated else 10 * _POLL_SECONDS)[0]
                for name, driver, address in _written({key: fd for key, fd in files.items() if fd in ready}):
                    if name == "bind":
                        _bind(store, driver, address)
                    elif not _unbind(store, driver, address):
                        queued = _written(files)
                        opened.close()
                        while not _unbind(store, driver, address):
                            time.sleep(_POLL_SECONDS)
                        for _, driver, address in (each for each in queued if each[0] == "bind"):
                            _bind(store, driver, address)
                        is_outdated = True
                if is_outdated:
                    former = opened.pop_all()  # a write would be lost if its FIFO had no reader meanwhile
                    break
        time.sleep(_POLL_SECONDS)


def _written(files: dict[tuple[str, str], int]) -> list[tuple[str, str, str]]:
    found = []
    for (name, driver), descriptor in files.items():
        with suppress(BlockingIOError):
            text = os.read(descriptor, 4096).decode(errors="replace")
            found += [(name, driver, address) for address in _ADDRESS.findall(text)]
    return found


def _unbind(store: StateStore, name: str, address: str) -> bool:
    """Begin or go on with an unbind, and return whether it is over."""
    with DriverEditor.of(store) as driver:
        state, gpu = driver.state, _gpu_at(driver, address)
        if state.unbinding != address and sysfs.driver_of(state, address) != name:
            return True
        is_held = address in state.hanging_unbinds or _is_held(store, driver, gpu, name, address)
        if state.unbinding != address:  # the link goes before the wait
            state.bindings[address], state.unbinding = None, address
            if is_held:
                state.unbinds_in_use += 1
                line = f"NVRM: Attempting to remove device {address} with non-zero usage count!"
                kmsg.append(driver.tree, state, [line] * (name == "nvidia"))
            if gpu:
                gpu.hidden = True
            driver.set_module(state.module)
        if not is_held:
            state.unbinding = None
            state.cdevs.pop(address, None)
            driver.set_module(state.module)
        return not is_held


def _bind(store: StateStore, name: str, address: str) -> None:
    with DriverEditor.of(store) as driver:
        state, gpu = driver.state, _gpu_at(driver, address)
        if address not in vfio.groups(state) or sysfs.driver_of(state, address):
            return
        override = driver.tree.local(f"{sysfs.PCI}/{address}/driver_override").read_text().strip()
        if name in vfio.MODULES.values():
            if override != name:
                return
            state.bindings[address] = name
            state.cdevs[address] = next(n for n in count() if n not in state.cdevs.values())
            if gpu:
                gpu.hidden = True
        elif override in ("", "(null)") and name == ("nvidia" if gpu else sysfs.AUDIO_DRIVER):
            state.bindings.pop(address, None)
            if gpu:
                taken = {other.minor for other in state.driven_gpus if other is not gpu}
                gpu.minor, gpu.hidden = next(n for n in count() if n not in taken), False
                gpu.persistence, gpu.compute_mode, gpu.time_slice = False, 0, 0
                resets.reset(gpu)
        driver.set_module(state.module)
        if gpu and state.nodes and name == "nvidia":
            kernel.make_nodes(driver.tree, state)


def _gpu_at(driver: DriverEditor, address: str) -> Gpu | None:
    return next((gpu for gpu in driver.state.present_gpus if gpu.bus_id == address), None)


def _is_held(store: StateStore, driver: DriverEditor, gpu: Gpu | None, name: str, address: str) -> bool:
    if gpu is None:
        return False
    if name == "nvidia" and (resets.is_held(store, driver.state, gpu, 0) or driver.state.has_drm):
        return True
    node = (
        devnodes.gpu_node(gpu).path if name == "nvidia" else f"/dev/vfio/{vfio.groups(driver.state)[address]}"
    )
    for descriptor in driver.tree.local("/proc").glob("[0-9]*/fd/*") if not driver.state.live else ():
        with suppress(OSError):
            if os.readlink(descriptor) == node:
                return True
    return False
