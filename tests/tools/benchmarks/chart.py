"""The headline results as an SVG bar chart, with a panel and a scale for each scenario."""

from html import escape

from .table import number

PANEL, LABELS, BARS, LINE, MARGIN = 460, 170, 210, 20, 20
OURS, OTHERS = "#0c7a54", "#aab2bb"


def text(x, y, words, attributes=""):
    return f'<text x="{x}" y="{y}" {attributes}>{escape(words)}</text>'


def panel(scenario, results):
    """A scenario's SVG elements, and their height."""
    figures = [(trial, results.median(scenario, trial)) for trial in scenario.trials]
    figures = [(trial, value) for trial, value in figures if value is not None]
    figures.sort(key=lambda pair: pair[1], reverse=scenario.higher_is_better)
    longest = max(value for _, value in figures)
    better = "more" if scenario.higher_is_better else "less"
    elements = [
        text(0, 14, scenario.title.replace("`", ""), 'font-weight="bold" font-size="13"'),
        text(0, 30, f"{scenario.unit}, {better} is better", 'fill="#59636e"'),
    ]
    y = 38
    for trial, value in figures:
        is_ours = trial is scenario.ours
        name = "django-task-coordinator" if is_ours else trial.name
        width = max(1, round(BARS * value / longest))
        colour = OURS if is_ours else OTHERS
        elements += [
            text(LABELS - 8, y + 12, name, 'text-anchor="end"'),
            f'<rect x="{LABELS}" y="{y}" width="{width}" height="15" fill="{colour}"/>',
            text(LABELS + width + 6, y + 12, number(value)),
        ]
        y += LINE
    return elements, y + MARGIN


def svg(scenarios, results):
    panels = [
        panel(scenario, results)
        for scenario in scenarios
        if scenario.charted and results.median(scenario, scenario.ours) is not None
    ]
    if not panels:
        raise SystemExit(f"{results.path} has nothing to draw. Run the benchmarks first.")
    body, y = [], MARGIN
    for first in range(0, len(panels), 2):
        pair = panels[first : first + 2]
        for column, (elements, _) in enumerate(pair):
            body += [f'<g transform="translate({MARGIN + column * PANEL} {y})">', *elements, "</g>"]
        y += max(height for _, height in pair)
    body.append(text(MARGIN, y, results.machine, 'fill="#59636e" font-size="10"'))
    size = f'viewBox="0 0 {2 * PANEL + MARGIN} {y + MARGIN}"'
    style = 'font-family="sans-serif" font-size="12" fill="#1f2328"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style} role="img">',
            "<title>django-task-coordinator beside other job queues</title>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            *body,
            "</svg>\n",
        ]
    )
