"""Follows the config file and the Node label that chooses it. A bad config never replaces a good one."""

from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path, PurePath

import anyio

from agent.core import log as logging
from agent.core.errors import UsageError
from agent.core.reconcile import reconcile
from agent.driver.known_gpus import GPUS_FILE
from agent.host.looks import UnreadableError
from agent.host.store import FileFormat, Report, Store
from agent.host.tree import Host
from agent.model import problems
from agent.model.devices import Gpu
from agent.model.findings import Finding
from agent.model.inventory import DriverState
from agent.model.node import PREFIX, Event, Wish
from agent.model.text import nearest, printable
from agent.settings.core import ConfigsSettings, Settings
from agent.settings.document import ConfigText
from agent.settings.keys import folded
from agent.settings.load import Loaded, Loader
from agent.state.assignments import wanted_assignments
from agent.state.shared import State

IN_FORCE, REFUSED = f"{PREFIX}config", f"{PREFIX}config-refused"
_POLL_SECONDS = 0.4
# An editor empties a file before it writes it, and an empty config is valid.
_SETTLE_SECONDS = 0.15
_FIXED_AT_START = ("host_root", "node_name", "namespace", "kubeconfig", "http", "configs")
_RELOADS = ("gpu_agent_config_reloads_total", "Changes of the config file, or of its label.")

log = logging.Log("config")

EMPTY = ConfigText("(empty)", "")


@dataclass(frozen=True, slots=True)
class StoredText:
    """A config file's name and text, inside config.json."""

    name: str
    text: str

    def to_model(self) -> ConfigText:
        return ConfigText(self.name, self.text)


@dataclass(frozen=True, slots=True)
class StoredConfig:
    """The content of config.json: the last config that was good on this node's hardware."""

    source: str
    label: str | None
    config: StoredText


class Configuration:
    """Loads this node's config, and puts each later change of it in force or refuses it."""

    def __init__(self, loader: Loader) -> None:
        """Load the config for the start.

        Raises UsageError if a flag or a variable is bad, or if the one named file has never been good.
        """
        self._loader = loader
        self._base = loader.load_with(None).settings
        self._source = str(self._base.configs.dir or self._base.config_file or "")
        try:
            stored, unknown = self._store(None).load() if self._source else None, False
        except UnreadableError:  # `run` waits until the file can be read
            stored, unknown = None, True
        self._last_good = stored if stored and stored.source == self._source else None
        self._started = self._accepted = self._has_chosen_plugins = False
        self._in_force = EMPTY
        try:
            self._in_force = read_wanted(self._base, self._last_good.label if self._last_good else None)
            self.loaded = loader.load_with(self._in_force)
        except UsageError:
            if self._last_good is None and self._base.configs.dir is None and not unknown:
                raise
            self._in_force, self.loaded = self._fallback() or (EMPTY, loader.load_with(None))

    async def run(self, state: State, applied: anyio.Event, *, has_node: bool) -> None:
        """Follow the config until cancelled. Set `applied` once this node's own config is in force."""
        store = self._store(state.findings.report)
        stored = store.load()
        if stored and stored.source == self._source and not self._started:
            self._last_good = stored  # the previous agent may have written it since this one began
        seen: tuple[object, ...] = ()

        async def step() -> float | None:
            nonlocal seen
            if has_node and self._base.configs.dir and not (state.node.current or self._last_good):
                state.findings.report("config", [problems.NODE_NOT_READ.found()])
                self._has_chosen_plugins = True
                applied.set()
                return None
            label, snapshot = self._label(state), state.inventory.current
            wanted = self._read(label)
            if seen and wanted != seen[0]:
                await anyio.sleep(_SETTLE_SECONDS)
                if self._read(label) != wanted:
                    return 0
            inputs = (wanted, label, snapshot.gpus, snapshot.cards, snapshot.state)
            if inputs != seen:
                seen = inputs
                self._consider(state, wanted, label)
            if self._last_good:
                store.save(self._last_good)
            self._started = self._has_chosen_plugins = True
            applied.set()
            return _POLL_SECONDS if self._source else None

        await reconcile(step)

    def _consider(self, state: State, wanted: ConfigText | str, label: str | None) -> None:
        if isinstance(wanted, str):
            self._refuse(state, wanted)
            return
        try:
            loaded = self.loaded if wanted == self._in_force else self._loader.load_with(wanted)
        except UsageError as error:
            self._refuse(state, str(error))
            return
        gpus = state.inventory.current.gpus
        is_edit = self._last_good is not None and self._last_good.config.to_model() != wanted
        is_checked = gpus or state.inventory.current.state is DriverState.NOT_NEEDED
        # The plugins are chosen before the GPUs are read, and a config that is then refused must choose none.
        known = self._remembered_gpus() if is_edit and not is_checked else gpus
        flaws = wanted_assignments(known, loaded.settings, state.requests.current.annotations).flaws
        if flaws and is_edit:
            place = _line_of(flaws[0], loaded) or wanted.name
            self._refuse(state, f"{place}: {flaws[0].message} {flaws[0].fix}")
            return
        # A config is known to be good only once it has been checked against the GPUs.
        if self._source and is_checked and not flaws:
            self._last_good = StoredConfig(self._source, label, StoredText(wanted.name, wanted.text))
        self._accepted = True
        self._apply(state, wanted, loaded, [])

    def _remembered_gpus(self) -> tuple[Gpu, ...]:
        with suppress(UnreadableError):
            return tuple(gpu.to_model() for gpu in Store(Host(self._base.host), GPUS_FILE).load() or ())
        return ()

    def _refuse(self, state: State, why: str) -> None:
        # A config that was only guessed at the start, before the label was known, is no fallback.
        serving = (self._in_force, self.loaded) if self._accepted else None
        if kept := self._fallback() or serving:
            message = f"A config was refused, and {_title(kept[0])} stays in force. {why}"
            self._apply(state, *kept, [problems.CONFIG_REFUSED.found(message)])
        else:
            self._apply(state, EMPTY, self._loader.load_with(None), [problems.NO_GOOD_CONFIG.found(why)])

    def _apply(self, state: State, config: ConfigText, loaded: Loaded, findings: list[Finding]) -> None:
        if self._source and (config != self._in_force or not self._started):
            log.info("A config is in force", config=_title(config))
            if self._started:
                state.metrics.counter(*_RELOADS).add(result="applied")
                state.events.post(Event("ConfigApplied", f"The config {_title(config)} is in force."))
        if findings and findings[0] not in state.findings.current.all:
            state.metrics.counter(*_RELOADS).add(result="refused")
        self._in_force, self.loaded = config, loaded
        settings, deferred = self._without_deferred(state.settings.current, loaded.settings)
        if settings.log != state.settings.current.log:
            logging.configure(settings.log.level, settings.log.format)

        annotations = {}
        if self._source and not any(finding.withholds for finding in findings):
            annotations[IN_FORCE] = _title(config)
        if findings:
            annotations[REFUSED] = printable(findings[0].message)[:2000]
        has_gpus = bool(state.inventory.current.cards or state.inventory.current.gpus)
        if has_gpus or not self._source:
            state.wishes.wish("config", Wish(annotations=annotations))
        warnings = (*loaded.warnings, *deferred)
        state.findings.report("config", [*findings, *map(problems.SETTING_IGNORED.found, warnings)])
        state.settings.set(settings)

    def _without_deferred(self, running: Settings, new: Settings) -> tuple[Settings, list[str]]:
        """Return the new settings without the changes that need a restart, and a warning for each."""
        names = [name for name in _FIXED_AT_START if getattr(running, name) != getattr(new, name)]
        for name in self._loader.toggled:
            if self._has_chosen_plugins and getattr(running, name).enabled != getattr(new, name).enabled:
                names.append(name)
        kept = new.model_copy(update={name: getattr(running, name) for name in names})
        return kept, [f"A change of {name} takes effect when the agent next starts." for name in names]

    def _fallback(self) -> tuple[ConfigText, Loaded] | None:
        with suppress(UsageError):  # a variable may have changed since
            if self._last_good:
                config = self._last_good.config.to_model()
                return config, self._loader.load_with(config)
        return None

    def _label(self, state: State) -> str | None:
        if node := state.node.current:
            return node.labels.get(self._base.configs.label)
        return self._last_good.label if self._last_good else None

    def _read(self, label: str | None) -> ConfigText | str:
        """Return the wanted config, or a message if it cannot be chosen or read."""
        try:
            return read_wanted(self._base, label)
        except UsageError as error:
            return str(error)

    def _store(self, report: Report | None) -> Store[StoredConfig]:
        return Store(Host(self._base.host), FileFormat("config.json", StoredConfig), report)


def _line_of(flaw: Finding, loaded: Loaded) -> str | None:
    """Return the `file:line` of the rule whose path begins the message. An origin is `file:line: path`."""
    rule = folded(flaw.message.split()[0])
    origins = (origin.rpartition(": ") for origin in loaded.origins.values())
    return next((line for line, _, path in origins if folded(path).removeprefix("agent.") == rule), None)


def _title(config: ConfigText) -> str:
    """Return the config's name, with enough of a digest to tell edits apart."""
    digest = sha256(config.text.encode()).hexdigest()[:8]
    return config.name if config == EMPTY else f"{PurePath(config.name).name}@{digest}"


def read_wanted(settings: Settings, label: str | None) -> ConfigText:
    """Read the config that the settings and the label choose. Raises UsageError."""
    if settings.configs.dir:
        name = _choose(settings.configs, _names(settings.configs.dir), label)
        return ConfigText.read(settings.configs.dir / name) if name else EMPTY
    return ConfigText.read(settings.config_file) if settings.config_file else EMPTY


def _names(directory: Path) -> list[str]:
    try:
        # The kubelet keeps a ConfigMap's real files in directories whose names start with two dots.
        return sorted(path.name for path in directory.iterdir() if path.is_file() and path.name[:2] != "..")
    except OSError as error:
        message = f"{directory}: cannot be listed: {error.strerror}. Mount the configs there."
        raise UsageError(message) from None


def _choose(settings: ConfigsSettings, names: list[str], label: str | None) -> str | None:
    choices = f"The configs are: {', '.join(names)}." if names else f"{settings.dir} holds none."
    if name := label or settings.default:
        if name in names:
            return name
        asker = f"The label {settings.label}={label}" if label else f"The default, {name},"
        guess = nearest(name, names)
        hint = f" Did you mean {guess}?" if guess else ""
        raise UsageError(f"{asker} names no config. {choices}{hint}")
    for fallback in settings.fallbacks:
        if fallback == "named" and "default" in names:
            return "default"
        if fallback == "single" and len(names) == 1:
            return names[0]
        if fallback == "empty":
            return None
    raise UsageError(f"No config applies. Set the label {settings.label}, or name a default. {choices}")
