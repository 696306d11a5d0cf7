"""A claim's CDI names. Its devices are in the common spec; only MPS clients need a spec of their own."""

from contextlib import suppress

from agent.host.writer import HostWriter
from agent.kubelet.dra import ClaimError, Prepared
from agent.model.claims import Claim
from agent.model.injection import Grant
from agent.model.mps import add_client
from agent.model.paths import HostPath, under
from agent.model.runtime import DEFAULT_CDI_DIRS, Runtime
from agent.plugin import Context
from agent.services.injection import cdi
from agent.services.injection.strategy import cdi_directory
from agent.settings.dra import DraSettings

_OURS = "gpu-node-agent-claim-{}.json"
_NVIDIAS = "k8s.gpu.nvidia.com-claim_{}.yaml"


class Specs:
    def __init__(self, context: Context[DraSettings]) -> None:
        self._context = context
        self._writer = HostWriter(context.host)

    def deliver(self, claim: Claim) -> list[Prepared]:
        """Raises ClaimError."""
        prepared, extras = [], dict[str, Grant]()
        for device in claim.devices:
            ids = [cdi.qualified(cdi.cdi_name(device.uuid or ""))]
            if device.daemon and device.mps:
                extras[name := f"{claim.uid}-{device.name}"] = grant = Grant()
                add_client(grant, device.daemon, device.mps)
                ids.append(f"{cdi.CLAIM_KIND}={name}")
            prepared.append(Prepared(device.request.partition("/")[0], device.name, ids, device.share_id))
        if extras:
            try:
                self._writer.write(self._path(claim.uid), cdi.render_extras(extras))
            except OSError as error:
                raise ClaimError(f"{self._path(claim.uid)} cannot be written: {error.strerror}") from None
        return prepared

    def has_own(self, uid: str) -> bool:
        return self._context.host.resolve(self._path(uid)) is not None

    def remove(self, uid: str) -> None:
        """Also the spec of NVIDIA's driver, if that prepared the claim before we took over."""
        for directory in {self._directory(), *DEFAULT_CDI_DIRS}:
            for name in (_OURS, _NVIDIAS):
                if self._context.host.resolve(path := under(directory, name.format(uid))):
                    with suppress(OSError):  # nobody names it any more
                        self._writer.remove(path)

    def owners(self) -> set[str]:
        """The UIDs of the claims that have a spec."""
        prefix, _, suffix = _OURS.partition("{}")
        names = self._context.host.names(self._directory(), _OURS.format("*"))
        return {name.removeprefix(prefix).removesuffix(suffix) for name in names}

    def _path(self, uid: str) -> HostPath:
        return under(self._directory(), _OURS.format(uid))

    def _directory(self) -> HostPath:
        state = self._context.state
        return cdi_directory(state.settings.current.injection, state.runtime.current or Runtime())
