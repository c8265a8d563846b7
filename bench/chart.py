"""Draw one-way time against message size as an SVG, on logarithmic axes."""

import math

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 760, 460, 64, 24, 20, 48
PEER_COLOURS = ["#0072b2", "#009e73", "#56b4e9", "#cc79a7", "#8c8c8c", "#e69f00"]
OUR_COLOUR = "#d55e00"
SIZE_MARKS = {8: "8 B", 64: "64 B", 512: "512 B", 4 << 10: "4 KiB", 32 << 10: "32 KiB"}
SIZE_MARKS |= {256 << 10: "256 KiB", 2 << 20: "2 MiB", 16 << 20: "16 MiB"}
TIME_MARKS = {100: "100 ns", 10**3: "1 µs", 10**4: "10 µs", 10**5: "100 µs", 10**6: "1 ms"}


def text(x: float, y: float, anchor: str, words: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def line(points: list[tuple[float, float]], colour: str, width: float) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def latency_by_size(series: dict[str, dict[str, float]], ours: str) -> str:
    """Each series maps a size in bytes to nanoseconds. `ours` is drawn bold."""
    times = [ns for timings in series.values() for ns in timings.values()]
    low, high = min(times) / 1.3, max(times) * 1.3

    def x(size: float) -> float:
        span = math.log(max(SIZE_MARKS) / min(SIZE_MARKS))
        return LEFT + (WIDTH - LEFT - RIGHT) * math.log(size / min(SIZE_MARKS)) / span

    def y(ns: float) -> float:
        return TOP + (HEIGHT - TOP - BOTTOM) * math.log(high / ns) / math.log(high / low)

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    for size, label in SIZE_MARKS.items():
        parts.append(line([(x(size), TOP), (x(size), HEIGHT - BOTTOM)], "#e4e4e4", 1))
        parts.append(text(x(size), HEIGHT - BOTTOM + 16, "middle", label))
    for ns, label in TIME_MARKS.items():
        if low <= ns <= high:
            parts.append(line([(LEFT, y(ns)), (WIDTH - RIGHT, y(ns))], "#e4e4e4", 1))
            parts.append(text(LEFT - 6, y(ns) + 4, "end", label))
    parts.append(text(WIDTH / 2, HEIGHT - 8, "middle", "One-way time by size; lower is better"))
    for place, (name, timings) in enumerate(series.items()):
        colour, width = (OUR_COLOUR, 3.0) if name == ours else (PEER_COLOURS[place], 1.3)
        parts.append(line([(x(int(size)), y(ns)) for size, ns in timings.items()], colour, width))
        row = TOP + 18 * (place + 1)
        parts.append(line([(LEFT + 14, row), (LEFT + 40, row)], colour, width))
        parts.append(text(LEFT + 46, row + 4, "start", name))
    frame = f'viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])
