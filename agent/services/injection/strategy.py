"""Choosing how the plan reaches the runtime. A runtime that ignores it would start pods with no GPU."""

from agent.model import problems
from agent.model.findings import Finding
from agent.model.injection import CDI_STRATEGIES, Strategy
from agent.model.paths import HostPath
from agent.model.runtime import Runtime
from agent.services.injection.cdi import ANNOTATION_PREFIX
from agent.services.runtime.releases import drops_cri_field
from agent.settings.core import InjectionSettings

_USUAL_CDI_DIR = HostPath("/var/run/cdi")


def choose_strategies(
    settings: InjectionSettings, runtime: Runtime
) -> tuple[frozenset[Strategy], list[Finding]]:
    strategies = frozenset(settings.strategies)
    if Strategy.AUTO in strategies:
        # Both routes: kubelets before 1.29 drop the CRI field, and newer runtimes may drop annotations.
        works = runtime.accepts_cdi and _runtime_reads(cdi_directory(settings, runtime), runtime)
        strategies = CDI_STRATEGIES if works else frozenset({Strategy.PLAIN})

    findings = []
    objections = {
        strategy: _objection(strategy, strategies, settings, runtime) for strategy in sorted(strategies)
    }
    if settings.check_runtime and all(objections.values()):
        evidence = [f"{strategy}: {objection}" for strategy, objection in objections.items()]
        findings.append(
            problems.STRATEGY_NOT_HONOURED.found(
                f"Pods would start without their GPUs, because {next(iter(objections.values()))}.",
                evidence=[*evidence, f"according to {runtime.source}"],
            )
        )
    if settings.hook and not strategies & CDI_STRATEGIES:
        findings.append(problems.OPTION_UNAVAILABLE.found("A hook is set, but only CDI can run hooks."))
    return strategies, findings


def cdi_directory(settings: InjectionSettings, runtime: Runtime) -> HostPath:
    return settings.cdi_dir or (
        _USUAL_CDI_DIR if _runtime_reads(_USUAL_CDI_DIR, runtime) else runtime.cdi_dirs[-1]
    )


def annotation_prefix(settings: InjectionSettings) -> str:
    """Another prefix addresses NVIDIA's runtime, which `auto` never counts on."""
    return ANNOTATION_PREFIX if Strategy.AUTO in settings.strategies else settings.cdi_annotation_prefix


def _runtime_reads(directory: HostPath, runtime: Runtime) -> bool:
    def spelled(path: str) -> str:
        return path.removeprefix("/var") if path.startswith("/var/run/") else path

    return spelled(directory) in map(spelled, runtime.cdi_dirs)


def _objection(
    strategy: Strategy, chosen: frozenset[Strategy], settings: InjectionSettings, runtime: Runtime
) -> str | None:
    """Why `strategy` is known not to work here."""
    if strategy is Strategy.PLAIN:
        return None
    if strategy in CDI_STRATEGIES:
        if strategy is Strategy.CDI_ANNOTATIONS and runtime.nvidia_is_default:
            return None  # NVIDIA's runtime can act on them by itself
        if runtime.accepts_cdi is False:
            return f"{runtime.name} has CDI off, or is too old for it"
        if strategy is Strategy.CDI_CRI and drops_cri_field(runtime):
            return f"{runtime.name} {runtime.version} is too old for `cdi-cri`"
        foreign = strategy is Strategy.CDI_ANNOTATIONS and annotation_prefix(settings) != ANNOTATION_PREFIX
        if foreign and runtime.nvidia_is_default is False:
            return f"{runtime.name} reads only annotations that start with {ANNOTATION_PREFIX}"
        directory = cdi_directory(settings, runtime)
        if runtime.source and not _runtime_reads(directory, runtime):
            return f"{runtime.name} does not read CDI specs from {directory}"
        return None
    if runtime.nvidia_is_default is False:
        return (
            f"`{strategy}` needs NVIDIA's runtime, and {runtime.name}'s default is {runtime.default_handler}"
        )
    if strategy is Strategy.VOLUME_MOUNTS and runtime.toolkit_accepts_volume_mounts is False:
        return "the toolkit does not have accept-nvidia-visible-devices-as-volume-mounts on"
    if strategy is Strategy.ENVVAR and Strategy.VOLUME_MOUNTS in chosen:
        return "`volume-mounts` overrides the variable that `envvar` sets"
    if strategy is Strategy.ENVVAR and runtime.toolkit_accepts_envvar is False:
        return "the toolkit has accept-nvidia-visible-devices-envvar-when-unprivileged off"
    return None
