"""What tasks' own start and end times say of a limit."""


def spans(site, tag):
    return sorted(tuple(map(float, note.split())) for note in site.marks(tag))


def most_at_once(spans):
    running, most = 0, 0
    for _, change in sorted([(began, 1) for began, _ in spans] + [(ended, -1) for _, ended in spans]):
        running += change
        most = max(most, running)
    return most


def shortest_window(spans, count):
    """The least time in which more than `count` of them began."""
    starts = sorted(began for began, _ in spans)
    return min(
        (later - first for first, later in zip(starts, starts[count:], strict=False)), default=float("inf")
    )
