"""A GPU's memory slices, drawn left to right."""

from rich.text import Text

from agent.model.mig.layout import Instance, Layout, MigState

_WIDTH = 72  # with a short title, that fills 80 columns


def draw(state: MigState, layout: Layout, *, beside: Layout | None = None, style: str = "") -> Text:
    """What `beside` does not have is shown in `style`."""
    columns = _WIDTH // (state.memory_slices or 8)
    if not layout.enabled:
        return Text(f"[{'whole GPU':^{_WIDTH - 2}}]", style if beside and beside.enabled else "")
    line, free = Text(), f"{'.':^{columns}}"
    for instance in layout.instances:
        profile = state.profile(instance.profile)
        room = (profile.size if profile else 1) * columns - 2
        line.append(free * (instance.start - len(line) // columns), "dim")
        changed = beside is not None and instance not in beside.instances
        line.append(f"[{_label(instance, room):^{room}}]", style if changed else "")
    line.append(free * ((_WIDTH - len(line)) // columns), "dim")
    line.rstrip()
    return line


def _label(instance: Instance, room: int) -> str:
    whole = len(instance.computes) == 1 and instance.profile.startswith(f"{instance.computes[0]}g")
    sizes = [f"{slices}c" for slices in reversed(instance.computes)]
    parts = "" if whole else f" {'+'.join(sizes) or 'empty'}"
    size, _, suffix = instance.profile.partition("gb")
    short = size.partition(".")[0] + suffix
    spellings = (instance.profile + parts, short + parts, parts.strip() or short)
    return next((spelling for spelling in spellings if len(spelling) <= room), spellings[-1][:room])
