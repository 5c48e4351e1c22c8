// Rolling a run back: a preview, and then exactly what the preview showed.

import { post } from "./api.js";
import { button, choices, dialog, fill, form, h, pill } from "./dom.js";
import { counted, request } from "./words.js";

/** Restored and removed paths past this many are only counted. Every other path is listed. */
const LISTED = 100;

/** @param {HTMLElement} tag @param {string} what @param {string} [why] */
const row = (tag, what, why) => h("li", "", tag, h("div", "", h("code", "", what), why && h("p", "muted", why)));

/** @param {RolledBack["paths"][number]} path */
const isChange = ({ outcome }) => outcome === "restored" || outcome === "removed";

/** @param {RolledBack} report */
const changed = ({ paths }) => paths.filter(isChange);

/** @param {RolledBack} report */
function effects(report) {
  const troubled = report.paths.filter((path) => !isChange(path));
  const paths = [...troubled, ...changed(report).slice(0, LISTED)].map(({ path, outcome, reason }) => {
    const tag = {
      restored: pill(report.dry_run ? "to restore" : "restored", "good"),
      removed: pill(report.dry_run ? "to remove" : "removed", "good"),
      already_restored: pill("as it was"),
      conflict: pill("left alone", "warn"),
      impossible: pill("impossible", "bad"),
    };
    return row(tag[outcome], path, reason);
  });
  const requests = report.requests.flatMap(({ requests, state, undo, why }) => {
    const notes = { possible: `${undo?.tool} can compensate for it.`, irreversible: "No tool compensates for it.", compensated: why, failed: why, unknown: why };
    const tone = state === "compensated" ? "good" : state === "possible" ? "warn" : "bad";
    return requests.map((sent) => row(pill(state === "possible" ? "sent" : state, tone), request(sent), notes[state]));
  });
  const waiting = (report.unmerged ?? []).map(({ run }) => row(pill("unmerged"), run, "Its unmerged work has changed no file, and stays until it is merged or discarded."));
  const more = changed(report).length - LISTED;
  return h("ul", "effects", paths, more > 0 && h("li", "muted", `And ${counted(more, "more path")}.`), requests, waiting);
}

/** @param {Shell} shell @param {string} run */
export async function askToRollBack(shell, run) {
  const [work, content] = [{ runs: [run] }, h("div", "stack", h("p", "muted", "Working out what it would do…"))];
  const box = dialog(`Roll back run ${run}?`, () => content);
  const close = () => box.close();
  try {
    /** @type {RolledBack} */
    const preview = await post("rollback", { work, dry_run: true });
    const canCompensate = preview.requests.some(({ state, undo }) => undo && (state === "possible" || state === "failed"));
    const compensate = h("input", { type: "checkbox" });
    const rollBack = async () => {
      /** @type {RolledBack} */
      const done = await post("rollback", { work, plan: preview.plan, compensate: compensate.checked });
      const note = done.id && h("p", "muted", "To take this back: ", h("code", "", `belay rollback --call ${done.id}`));
      fill(box, h("h2", "", `Rolled back ${counted(changed(done).length, "path")}`), effects(done), note, h("div", "choices", button("Close", close)));
      box.querySelector("button")?.focus();
      await shell.refresh();
    };
    const hasWork = canCompensate || changed(preview).length > 0;
    const note = hasWork ? "Nothing has changed yet. Later work by anyone else is left alone." : "There is nothing left to take back.";
    const tick = canCompensate && h("label", "tick", compensate, "Also run the undo tools. This sends requests.");
    fill(content, form("", rollBack, h("p", "muted", note), effects(preview), tick, choices(close, hasWork && h("button", "danger", "Roll back"))));
    box.querySelector("button")?.focus();
  } catch (error) {
    fill(content, h("p", "error", error instanceof Error && error.message), choices(close, false));
  }
}
