"""`gpu-agent sim`: make a simulated GPU node, change it, and break it."""

import argparse
import json
import shlex
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from agent.errors import AgentError, UsageError
from agent.model.text import counted, printable
from agent.sim import versions
from agent.sim.devnodes import EXTRAS
from agent.sim.hardware import MODELS
from agent.sim.node import SimNode
from agent.sim.platforms import PLATFORMS
from agent.sim.state import Fault, Gpu
from agent.sim.topology import LINKS, MAX_GPUS

_Action = Callable[[argparse.Namespace], None]
_LAYOUT_HELP = "profiles such as 3g.20gb,1g.5gb; 'on' for MIG with no instances; 'off'"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Example: gpu-agent sim create /tmp/node --model h100 --gpus 4 --platform gke"
    commands = parser.add_subparsers(metavar="ACTION", required=True)

    def command(name: str, action: _Action, summary: str) -> argparse.ArgumentParser:
        child = commands.add_parser(name, help=summary, description=f"{summary}.", allow_abbrev=False)
        child.add_argument("root", type=Path, metavar="DIR", help="the node's directory")
        child.set_defaults(act=action)
        return child

    _configure_create(command("create", _create, "Make a node in a new or empty directory"))
    show = command("show", _show, "Show a node's GPUs, driver and faults")
    show.add_argument("--json", action="store_true", help="print JSON, for scripts")
    _configure_driver(command("driver", _driver, "Install, upgrade or remove the driver"))
    mig = command("mig", _mig, "Set the MIG layout of a GPU")
    mig.add_argument("gpu", type=int, metavar="GPU", help="its index")
    mig.add_argument("layout", nargs="+", metavar="LAYOUT", help=_LAYOUT_HELP)
    _configure_fault(command("fault", _fault, "Inject a fault, or clear them all"))
    command("destroy", _destroy, "Stop a node's daemon and delete its directory")


def run(arguments: argparse.Namespace) -> int:
    try:
        arguments.act(arguments)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise AgentError(f"{error.filename or arguments.root}: {error.strerror}") from None
    return 0


def _configure_create(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        default="a100",
        help=f"{', '.join(MODELS)}; or one for each GPU, with commas (default: a100)",
    )
    add("--gpus", type=int, metavar="N", help=f"0 to {MAX_GPUS} (default: 8, or one for each model listed)")
    add("--platform", default="ubuntu", help=f"{', '.join(PLATFORMS)} (default: ubuntu)")
    add("--driver", default=versions.DEFAULT, metavar="VERSION", help="(default: %(default)s)")
    add("--no-driver", action="store_true", help="only the cards; install the driver later")
    add("--links", help=f"NVLink: {', '.join(LINKS)} (default: nvswitch where the GPUs allow it)")
    add("--extras", default="", metavar="LIST", help=f"any of {', '.join(EXTRAS)}, with commas")
    add(
        "--mig",
        action="append",
        default=[],
        metavar="GPU=LAYOUT",
        help="such as 0=3g.20gb,1g.5gb; repeatable",
    )
    add("--clique", metavar="UUID.ID", help="the NVLink clique of h100 GPUs")
    add("--machine", metavar="NAME", help="the product name in DMI")
    add("--live", action="store_true", help="on a lab node only: make the node itself, with DIR /")


def _configure_driver(parser: argparse.ArgumentParser) -> None:
    changes = parser.add_subparsers(dest="change", metavar="CHANGE", required=True)

    def change(name: str, summary: str, version: str | None = None) -> argparse.ArgumentParser:
        child = changes.add_parser(name, help=summary, description=f"{summary}.", allow_abbrev=False)
        if version:
            child.add_argument("version", nargs="?", metavar="VERSION", help=f"(default: {version})")
        return child

    install = change("install", "Install libraries, module and device nodes", "the node's")
    install.add_argument("--no-nodes", action="store_true", help="make no device nodes")
    change("remove", "Remove all of those, whoever uses them")
    libraries = change("install-libraries", "Add files only, beside any others", "the node's")
    libraries.add_argument("--platform", help="lay them out as another platform does")
    change("remove-libraries", "Remove files only", "all")
    load = change("load", "Load the kernel module", "the node's")
    change("unload", "Unload the kernel module, unless a process uses it")
    for child in (install, load):
        child.add_argument("--no-uvm", action="store_true", help="leave nvidia-uvm unloaded")


def _configure_fault(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", metavar="FAULT", required=True)

    def kind(name: str, summary: str) -> argparse.ArgumentParser:
        return kinds.add_parser(name, help=summary, description=f"{summary}.", allow_abbrev=False)

    kind("lose", "A GPU falls off the bus").add_argument("gpu", type=int, metavar="GPU", help="its index")
    hang = kind("hang", "NVML calls block until faults are cleared")
    crash = kind("crash", "NVML calls kill their process")
    fail = kind("fail", "NVML calls return an error")
    fail.add_argument("code", metavar="CODE", help="a number, or a name such as NOT_SUPPORTED")
    for child in (hang, crash, fail):
        child.add_argument("--gpu", type=int, help="only calls for this GPU")
        child.add_argument("--call", metavar="FUNCTION", help="only this function, such as nvmlDeviceGetName")
    kind("clear", "End all faults")


def _create(arguments: argparse.Namespace) -> None:
    models = _words(arguments.model)
    node = SimNode.create(
        arguments.root,
        model=models if len(models) > 1 else arguments.model,
        gpus=arguments.gpus,
        platform=arguments.platform,
        driver=arguments.driver,
        installed=not arguments.no_driver,
        links=arguments.links,
        extras=_words(arguments.extras),
        mig={index: layout for index, layout in map(_assignment, arguments.mig) if layout is not None},
        clique=arguments.clique,
        machine=arguments.machine,
        live=arguments.live,
    )
    _print(node)
    root = printable(shlex.quote(str(node.root)))
    print(f"\nLook at it:  GPU_AGENT_HOST_ROOT={root} gpu-agent doctor")
    print(f"Remove it:   gpu-agent sim destroy {root}")


def _show(arguments: argparse.Namespace) -> None:
    node = SimNode.open(arguments.root)
    if arguments.json:
        print(json.dumps(_report(node), indent=2))
    else:
        _print(node)


def _driver(arguments: argparse.Namespace) -> None:
    node = SimNode.open(arguments.root)
    match arguments.change:
        case "install":
            node.install_driver(arguments.version, nodes=not arguments.no_nodes, uvm=not arguments.no_uvm)
        case "remove":
            node.remove_driver()
        case "install-libraries":
            node.install_libraries(arguments.version or node.state.version, arguments.platform)
        case "remove-libraries":
            node.remove_libraries(arguments.version)
        case "load":
            node.load_module(arguments.version, uvm=not arguments.no_uvm)
        case "unload":
            node.unload_module()
    _print_driver(node)


def _mig(arguments: argparse.Namespace) -> None:
    node = SimNode.open(arguments.root)
    node.set_mig(arguments.gpu, _layout(",".join(arguments.layout)))
    print(f"GPU {arguments.gpu}: {_describe_mig(node.gpus[arguments.gpu]) or 'MIG off'}")


def _fault(arguments: argparse.Namespace) -> None:
    node = SimNode.open(arguments.root)
    match arguments.kind:
        case "lose":
            node.lose_gpu(arguments.gpu)
        case "hang":
            node.hang(arguments.gpu, arguments.call)
        case "crash":
            node.crash(arguments.gpu, arguments.call)
        case "fail":
            node.fail(arguments.call, arguments.code, arguments.gpu)
        case "clear":
            node.clear_faults()
    _print_faults(node)


def _destroy(arguments: argparse.Namespace) -> None:
    node = SimNode.open(arguments.root)
    node.destroy()
    print(f"Destroyed the simulated node at {printable(str(node.root))}")


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _layout(text: str) -> list[str] | None:
    return {"off": None, "on": []}.get(text.lower(), _words(text))


def _assignment(text: str) -> tuple[int, list[str] | None]:
    index, equals, layout = text.partition("=")
    if not (equals and index.isdecimal()):
        raise UsageError(f"--mig takes a GPU's index and its layout, such as 0=3g.20gb,1g.5gb; not {text!r}.")
    return int(index), _layout(layout)


def _report(node: SimNode) -> dict[str, Any]:
    state = node.state
    return {
        "root": str(node.root),
        "platform": state.platform,
        "live": state.live,
        "driver_root": str(node.driver_root),
        "dev_root": str(node.dev_root),
        "library_dir": str(node.library_dir),
        "module": state.module and asdict(state.module),
        "libraries": [asdict(installation) for installation in state.installations],
        "extras": state.extras,
        "clique": state.clique,
        "gpus": [{"name": gpu.name, **asdict(gpu)} for gpu in state.gpus],
        "faults": [asdict(fault) for fault in state.faults],
        "clients": node.clients(),
    }


def _print(node: SimNode) -> None:
    state = node.state
    print(f"Node       {printable(str(node.root))} ({state.platform}, {counted(len(state.gpus), 'GPU')})")
    _print_driver(node)
    print(f"Clients    {', '.join(map(str, node.clients())) or 'none'}")
    _print_faults(node)
    if state.gpus:
        width = max(len(gpu.name) for gpu in state.gpus)
        print(f"\nGPU  {'NAME':{width}}  MINOR  NUMA  UUID")
        for gpu in state.gpus:
            print(f"{gpu.index:<3}  {gpu.name:{width}}  {gpu.minor:<5}  {gpu.numa_node:<4}  {gpu.uuid}")
            if layout := _describe_mig(gpu):
                print(f"     {layout}")


def _print_driver(node: SimNode) -> None:
    state = node.state
    module = state.module and state.module.version + (
        "" if state.module.uvm_major else ", without nvidia-uvm"
    )
    print(f"Module     {module or 'not loaded'}")
    places = []
    for found in state.installations:
        platform = PLATFORMS[found.platform]
        places.append(
            f"{found.version} in {platform.host_path(platform.libraries, found.version, state.kernel)}"
        )
    print(f"Libraries  {'; '.join(places) or 'none'}")


def _print_faults(node: SimNode) -> None:
    state = node.state
    lost = [f"GPU {gpu.index} is lost" for gpu in state.gpus if gpu.lost]
    print(f"Faults     {'; '.join([*lost, *map(_describe_fault, state.faults)]) or 'none'}")


def _describe_fault(fault: Fault) -> str:
    effect = {"hang": "hangs", "crash": "crashes", "fail": f"returns {fault.code}"}[fault.kind]
    return f"{fault.call or 'every call'}{'' if fault.gpu is None else f' for GPU {fault.gpu}'} {effect}"


def _describe_mig(gpu: Gpu) -> str | None:
    if gpu.mig is None:
        return None
    return f"MIG on: {', '.join(device.profile for device in gpu.mig) or 'no instances'}"
