"use strict";
// Keeps the parts of a page that are marked data-tc-live up to date, and takes long actions on.
{
    const INTERVAL = 5000;
    const PAUSED = "task_coordinator.refreshPaused";

    // A swap would take away what the reader has selected, or reached by keyboard.
    const isInUse = (part) => {
        const selection = document.getSelection();
        const isSelected = !selection.isCollapsed && selection.containsNode(part, true);
        return isSelected || part.querySelector(":focus-visible, :active") !== null;
    };

    const swap = (part, fresh) => {
        const states = [...part.querySelectorAll("[id]")].map((old) => [old.id, old.open, old.scrollLeft]);
        part.replaceWith(fresh);
        for (const [id, isOpen, scrollLeft] of states) {
            Object.assign(document.getElementById(id) ?? {}, {open: isOpen, scrollLeft});
        }
    };

    // Tells whether the page could be fetched.
    const refresh = async (control) => {
        const response = await fetch(location.href, {signal: AbortSignal.timeout(4 * INTERVAL)});
        if (!response.ok || response.redirected) {
            return false;
        }
        const page = new DOMParser().parseFromString(await response.text(), "text/html");
        const parts = [...document.querySelectorAll("[data-tc-live]")];
        if (!sessionStorage.getItem(PAUSED) && !parts.some(isInUse)) {
            parts.forEach((part) => swap(part, page.getElementById(part.id)));
            control.hidden = page.querySelector(".tc-refresh") === null;
        }
        return true;
    };

    const keepFresh = (control) => {
        const button = control.querySelector("[data-tc-pause]");
        const label = () => {
            button.textContent = sessionStorage.getItem(PAUSED) ? button.dataset.resume : button.dataset.pause;
        };
        button.addEventListener("click", () => {
            sessionStorage.setItem(PAUSED, sessionStorage.getItem(PAUSED) ? "" : "yes");
            label();
        });
        const step = async () => {
            if (!sessionStorage.getItem(PAUSED) && !document.hidden) {
                control.querySelector("[data-tc-stale]").hidden = await refresh(control).catch(() => false);
            }
            if (!control.hidden) {
                setTimeout(step, INTERVAL);
            }
        };
        label();
        control.hidden = false;
        setTimeout(step, INTERVAL);
    };

    document.addEventListener("DOMContentLoaded", () => {
        document.querySelectorAll(".tc-refresh").forEach(keepFresh);
        // Going back to the page must not start the action again.
        if (performance.getEntriesByType("navigation")[0]?.type !== "back_forward") {
            document.querySelector("[data-tc-continue]")?.click();
        }
    });
}
