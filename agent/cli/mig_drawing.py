"""A GPU's memory slices, drawn left to right."""

from rich.text import Text

from agent.model.mig.layout import Instance, Layout, MigState

_SLICE = 8  # columns: eight slices and a short label fit in 80


def draw(state: MigState, layout: Layout, *, beside: Layout | None = None, style: str = "") -> Text:
    """What `beside` does not have is shown in `style`."""
    width = (state.memory_slices or 8) * _SLICE
    if not layout.enabled:
        return Text(f"[{'whole GPU':^{width - 2}}]", style if beside and beside.enabled else "")
    line = Text()
    for instance in layout.instances:
        profile = state.profile(instance.profile)
        room = (profile.size if profile else 1) * _SLICE - 2
        line.append(_free(instance.start * _SLICE - len(line)), "dim")
        changed = beside is not None and instance not in beside.instances
        line.append(f"[{_label(instance, room):^{room}}]", style if changed else "")
    line.append(_free(width - len(line)), "dim")
    return line


def _free(columns: int) -> str:
    return f"{'.':^{_SLICE}}" * (columns // _SLICE)


def _label(instance: Instance, room: int) -> str:
    whole = len(instance.computes) == 1 and instance.profile.startswith(f"{instance.computes[0]}g")
    parts = "" if whole else f" {'+'.join(f'{slices}c' for slices in instance.computes) or 'empty'}"
    size, _, suffix = instance.profile.partition("gb")
    spellings = (instance.profile + parts, size + suffix + parts, size[:2] + suffix + parts)
    return next((spelling for spelling in spellings if len(spelling) <= room), spellings[-1][:room])
