"""What all controls start from."""

from pathlib import Path

from agent.sim.state import Gpu, State
from agent.sim.store import Store


class Controls:
    def __init__(self, root: Path) -> None:
        self.root = Path(root).resolve()
        self._store = Store(self.root)

    @property
    def state(self) -> State:
        """A copy; changing it changes nothing."""
        return self._store.load()

    @property
    def gpus(self) -> list[Gpu]:
        return self.state.gpus
