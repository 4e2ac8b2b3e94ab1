"""The results as a Markdown table."""

HEADINGS = ["Scenario", "Work", "Unit", "Ours", "Beside", "Ratio", "Must reach", "Aim for"]


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def compare(scenario, results):
    """Our figure, the best rival's, and how many times better ours is. Any may be None."""
    ours = results.median(scenario, scenario.ours)
    rivals = [results.median(scenario, trial) for trial in scenario.rivals]
    rivals = [value for value in rivals if value is not None]
    rival = (max if scenario.higher_is_better else min)(rivals, default=None)
    if not ours or not rival:
        return ours, rival, None
    return ours, rival, ours / rival if scenario.higher_is_better else rival / ours


def verdict(target, ours, rival, ratio):
    if target is None:
        return ""
    if ours is None or (target.needs_rival and ratio is None):
        return f"{target.text}: not measured"
    return f"{target.text}: {'met' if target.is_met(ours, rival, ratio) else '**missed**'}"


def figure(scenario, trial, results):
    entry = results.entry(scenario, trial)
    if not entry:
        return "not run" if trial.system.is_installed() else "not installed"
    if entry["error"]:
        return "**failed**"
    ours = results.entry(scenario, scenario.ours)
    single = "¹" if len(entry["samples"]) == 1 else ""
    apart = "†" if ours and entry["run"] != ours["run"] else ""
    return number(results.median(scenario, trial)) + single + apart


def row(scenario, results):
    ours, rival, ratio = compare(scenario, results)
    beside = [f"{trial.name}: {figure(scenario, trial, results)}" for trial in scenario.rivals]
    beside += [
        f"({trial.name}: {figure(scenario, trial, results)})" for trial in scenario.references
    ]
    return [
        f"`{scenario.name}`",
        scenario.title,
        scenario.unit,
        figure(scenario, scenario.ours, results),
        "; ".join(beside),
        "" if ratio is None else f"{ratio:.2f}x",
        verdict(scenario.must, ours, rival, ratio),
        verdict(scenario.aim, ours, rival, ratio),
    ]


def markdown(scenarios, results):
    rows = [row(scenario, results) for scenario in scenarios if scenario.name in results.scenarios]
    table = "\n".join(
        f"| {' | '.join(cells)} |" for cells in [HEADINGS, ["---"] * len(HEADINGS), *rows]
    )
    notes = ["Figures are medians. The ratio is to the best figure that is not in brackets."]
    if "¹" in table:
        notes.append("¹ Measured once.")
    if "†" in table:
        notes.append("† Not from the same run as ours.")
    return f"{table}\n\n{' '.join(notes)}\n\n{results.machine}."
