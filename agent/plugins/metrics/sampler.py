"""Samples the GPUs at an interval, whether or not anybody scrapes."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from math import inf
from time import monotonic, time
from typing import Any

import anyio

from agent.plugin import Context, Gpu, NvmlError, reconcile
from agent.plugin.gpus import StartError
from agent.plugin.host import system_memory
from agent.plugin.loops import Family, next_round, untracked
from agent.plugin.model import mps, problems
from agent.plugins.metrics.counters import chosen_fields
from agent.plugins.metrics.dcgm import DcgmExporter
from agent.plugins.metrics.fields import DEFAULT_FIELDS, RATE, Field
from agent.plugins.metrics.pod_labels import PodLabels
from agent.plugins.metrics.pods import OwnerFinder, memory_by_container, named_allocations, pod_families
from agent.plugins.metrics.sample import ProcessUse, Sample, idleness, unified_memory_use
from agent.plugins.metrics.settings import MetricsSettings

# `gpu-agent status` shows these, whichever fields are exported.
_STATUS_SOURCES = ("utilization", "memory", "temperature", "power")
# A query that is late counts as a hang of the GPU. So it gets only the usual sources and those that a GPU
# instance has too, and any others follow in batches.
_MAIN_SOURCES = {"bar1", *(field.source for field in DEFAULT_FIELDS.values())}
_BATCH = 64
# A change starts a round no sooner than this after the last one began, and after it ended.
_SINCE_START_SECONDS, _SINCE_END_SECONDS = 0.9, 0.05
_GRACE_SECONDS = 5


class Sampler:
    """Keeps the last sample of each GPU, and answers scrapes from those."""

    def __init__(self, context: Context[MetricsSettings]) -> None:
        self._context = context
        self._owners = OwnerFinder(context)
        self._pod_labels = PodLabels(context)
        self._exporter = DcgmExporter(context, self._pod_labels)
        self._fields: dict[str, Field] = {}
        self._samples: dict[str, Sample] = {}
        self._blanks: dict[str, Sample] = {}
        """For each GPU, a sample with only the values that are labels. It stands in for a missing one."""

    async def run(self) -> None:
        try:
            with self._context.metrics.collecting(self._families):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._pod_labels.run)
                    await reconcile(self._sample_all, wake_on=[self._context.state.usage_wanted])
        finally:
            self._context.state.usage.set({})
            self._context.state.pod_memory.set({})

    def _sampled(self) -> list[tuple[Gpu, Sample]]:
        gpus = self._context.inventory.gpus if self._context.inventory.driver else ()
        return [(gpu, self._samples[gpu.uuid]) for gpu in gpus if gpu.uuid in self._samples]

    def _known_gpus(self) -> tuple[Gpu, ...]:
        """Return the GPUs that are listed, and the absent ones that are still missed."""
        with untracked():
            named = {finding.device for finding in self._context.state.findings.current.all}
        return *self._context.inventory.gpus, *(
            gpu for gpu in self._context.inventory.absent if gpu.uuid in named
        )

    def _blank(self, gpu: Gpu) -> Sample:
        last = self._samples.get(gpu.uuid) or self._blanks.get(gpu.uuid)
        sources = (field.source for field in self._fields.values() if field.kind == "label")
        return Sample(0, {source: last.values.get(source) for source in sources if last}, {}, None)

    def _families(self) -> Iterator[Family]:
        oldest = monotonic() - 2 * self._context.settings.interval_ms / 1000 - _GRACE_SECONDS
        fresh = {gpu.uuid: sample for gpu, sample in self._sampled() if sample.taken > oldest}
        # A GPU that cannot be read keeps the series that need no reading: its Xids and its pods.
        samples = self._blanks | fresh
        sampled = [(gpu, samples[gpu.uuid]) for gpu in self._known_gpus() if gpu.uuid in samples]
        holders = self._context.state.holders.current
        allocations = list(named_allocations(holders, (sample for _, sample in sampled)))
        yield from self._exporter.families(self._fields, sampled, allocations)
        yield from pod_families(
            sampled, allocations, self._pod_labels, self._context.state.memory_limits.current
        )

    async def _sample_all(self) -> float:
        """Sample every GPU, and return the seconds until the next round."""
        context, began, interval = self._context, monotonic(), self._context.settings.interval_ms / 1000
        due = began + next_round(interval)
        self._fields, complaints = chosen_fields(context.settings)
        context.report(map(problems.COUNTERS_IGNORED.found, complaints))
        of_fields = (source for field in self._fields.values() for source in field.sources())
        sources = sorted({*_STATUS_SOURCES, *of_fields})
        self._owners.new_round()
        self._samples = {gpu.uuid: sample for gpu, sample in self._sampled()}
        known = set(self._samples)
        if driver := context.inventory.driver:
            for gpu in context.inventory.gpus:
                try:
                    self._samples[gpu.uuid] = await self._sample(gpu, sources, driver.version)
                except StartError:  # as while another GPU is reset, which ends nobody's idle time
                    break
                except NvmlError:  # the inventory and the health plugin report that
                    self._samples.pop(gpu.uuid, None)
        self._blanks = {
            gpu.uuid: self._blank(gpu) for gpu in (*context.inventory.gpus, *context.inventory.absent)
        }
        if "peers" in sources:
            await self._sample_peers()
        self._exporter.advance_windows(self._samples)
        context.state.usage.set(dict(self._usage()))
        context.state.pod_memory.set(memory_by_container(self._samples.values()))

        if self._samples:  # the NVML worker has others to answer too
            pause = max(began + min(_SINCE_START_SECONDS, interval) - monotonic(), _SINCE_END_SECONDS)
            await anyio.sleep(pause)
        # Rates and GPM metrics need a second sample, so a new GPU gets that at once.
        return 0 if self._samples.keys() - known else max(0, due - monotonic())

    async def _sample(self, gpu: Gpu, sources: list[str], driver_version: str) -> Sample:
        before = self._samples.get(gpu.uuid)
        first_index = {device.gpu_instance: device.index for device in reversed(gpu.mig_devices)}
        instances = [(index, instance) for instance, index in first_index.items()]
        since = time() - (monotonic() - before.taken if before else 1)
        main = [source for source in sources if source in _MAIN_SOURCES or source.startswith("gpm:")]
        answer = await self._context.nvml.ask(gpu, "telemetry", main, instances, since)
        now, others = monotonic(), sorted({*sources} - {*main, "device", "peers"})
        totals = _totals(answer["values"])
        for start in range(0, len(others), _BATCH):
            batch = await self._context.nvml.ask(gpu, "values", others[start : start + _BATCH])
            totals |= _totals(batch)
            answer["values"] |= batch
        values = {source: value for source, value in answer["values"].items() if value is not None}
        values["driver_version"] = driver_version
        if before and "peers" in before.values:  # until this round comes to them
            values["peers"] = before.values["peers"]
        for source, (total, when) in totals.items():
            earlier, then = before.totals.get(source, (inf, 0)) if before else (inf, 0)
            if total >= earlier:
                values[source] = (total - earlier) / (when - then)
        processes = await self._processes(gpu, answer)
        if gpu.unified_memory and gpu.memory_bytes and (system := system_memory(self._context.host)):
            values["memory"] = unified_memory_use(gpu.memory_bytes, system, processes or ())
        sample = Sample(now, values, dict(answer["instances"]), processes, totals)
        sample.idle.update(idleness(gpu, sample, before, self._context.state.holders.current))
        return sample

    async def _processes(self, gpu: Gpu, answer: dict[str, Any]) -> tuple[ProcessUse, ...] | None:
        if answer["processes"] is None:
            return None
        busy = None if answer["busy"] is None else dict(answer["busy"])
        uses = []
        for process in answer["processes"]:
            pid, device = process["pid"], gpu.uuid_at(*process["instance"])
            name, cgroup = (self._context.host.text(f"/proc/{pid}/{file}") for file in ("comm", "cgroup"))
            if not mps.is_server(name):
                share = None if busy is None else busy.get(pid, 0) / 100
                owner = await self._owners.owner_of(cgroup, device)
                uses.append(ProcessUse(device, name or "unknown", owner, process["memory_bytes"], share))
        return tuple(uses)

    async def _sample_peers(self) -> None:
        sampled = self._sampled()
        for gpu, sample in sampled:
            peers = [other.nvml_index for other, _ in sampled if other is not gpu]
            values = {source: value for source, value in sample.values.items() if source != "peers"}
            with suppress(NvmlError):
                statuses = zip(peers, await self._context.nvml.ask(gpu, "peer_status", peers), strict=True)
                values["peers"] = {peer: status for peer, status in statuses if status is not None}
            self._samples[gpu.uuid] = replace(sample, values=values)

    def _usage(self) -> Iterator[tuple[str, dict[str, float | None]]]:
        """Yield each device's figures for `gpu-agent status`."""
        for gpu, sample in self._sampled():
            yield gpu.uuid, _figures(sample.values, sample.values.get("utilization", {}).get("gpu"))
            for device in gpu.mig_devices:
                values = sample.instances.get(device.gpu_instance, {})
                yield device.uuid, _figures(values, round(values["gpm:1"]) if "gpm:1" in values else None)


def _totals(values: dict[str, Any]) -> dict[str, tuple[int, float]]:
    """Take the totals out of values that have just been read, and return each with the time."""
    totals = {source: values.pop(source) for source in list(values) if source.startswith(RATE)}
    return {source: (total, monotonic()) for source, total in totals.items() if total is not None}


def _figures(values: Mapping[str, Any], percent: int | None) -> dict[str, float | None]:
    memory, power = values.get("memory"), values.get("power")
    return {
        "utilization_percent": percent,
        "memory_used_mib": memory["used"] >> 20 if memory else None,
        "memory_total_mib": memory["total"] >> 20 if memory else None,
        "temperature_celsius": values.get("temperature"),
        "power_watts": power and power / 1000,
    }
