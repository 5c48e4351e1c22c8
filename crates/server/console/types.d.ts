// The parts of the API's answers that the console reads. Money is always a decimal in a string.

interface Me { name: string; roles: string[]; deployment: string; may_view: boolean; may_stop: boolean }
interface Amounts { spend?: string; calls?: number; refusals?: number; files_changed?: number; microseconds?: number }
interface Scope { agent?: string; tool?: string; run?: string }
interface Stop { scope: Scope & { deployment?: string }; by: string | null; reason: string | null; at: string | null }
interface Agent { name: string; tier: string; acts_as: string; hold: string | null; last_day: Amounts }
interface Subject { call: string; run: string; agent: string; tool: string }
interface Line { kind: "plain" | "warning" | "quoted" | "added" | "removed" | "position"; text: string }
interface Section { title: string; lines: Line[] }
interface Sent { method: string; url: string; fate: "unknown" | { answered: number } }
interface Changes { files: number; lines: Line[]; lines_left_out: number }

interface MergeScreen {
  calls: number;
  files: number;
  lines: Line[] | null;
  obstacles: { path: string; reason: string }[];
  digest: string | null;
  may_decide: boolean;
}

interface Budget {
  label: string;
  agents: string[] | null;
  unit: "money" | "seconds" | "bytes" | "count";
  used: string;
  limit: string;
  is_default: boolean;
}

interface Approval extends Subject {
  id: string;
  state: "pending" | "granted" | "running" | "done" | "denied" | "expired" | "void";
  classes: string[];
  needs: number;
  approvers: string[];
  suggestion: boolean;
  amount: string | null;
  currency: string;
  held_at: string;
  expires: string;
}

interface Pulse {
  now: string;
  stops: Stop[];
  approvals: Approval[];
  status: {
    currency: string;
    agents: Agent[];
    budgets: Budget[];
    running: Subject[];
    records: number;
    drill: [string, boolean] | null;
  };
}

interface ApprovalScreen {
  approval: Approval;
  standing: string;
  sections: Section[];
  arguments: string | null;
  may_decide: boolean;
  barred: string | null;
  needs_code: boolean;
}

interface Approved {
  granted: boolean;
  ran: { refused?: { refusal: { code: string; message: string } } } | null;
}

interface Run {
  id: string;
  agent: string;
  context: string | null;
  opened: string;
  last: string;
  calls: number;
  running: number;
  refusals: number;
  files_changed: number;
  unmerged_calls: number;
  requests_sent: number;
  spend: string;
  untrusted: string[];
}

/** A record of the audit trail. Which fields it has depends on its kind. */
interface Logged extends Partial<Subject> {
  seq: number;
  at: string;
  kind: string;
  id?: string;
  approval?: string;
  code?: string;
  message?: string;
  args?: { value?: unknown };
  result?: { value?: unknown };
  used?: Amounts;
  sent?: Sent[];
  scope?: Scope;
  decision?: { rule: string };
  by?: string;
  reason?: string | null;
  why?: string;
  signal?: string;
  action?: string;
  amount?: string | null;
  note?: string | null;
  from?: number;
  to?: number;
  change?: string;
}

interface Log { records: Logged[]; more: boolean }

interface Stopped {
  microseconds: number;
  calls: Subject[];
  runs: Run[];
  approvals_voided: number;
  revoked: string[];
  not_revoked: string | null;
  failures: string[];
  warnings: string[];
}

interface RolledBack {
  id: string | null;
  plan: string;
  dry_run: boolean;
  unmerged?: { run: string }[];
  paths: { path: string; outcome: "restored" | "removed" | "already_restored" | "conflict" | "impossible"; reason?: string }[];
  requests: {
    requests: Sent[];
    undo: { tool: string } | null;
    state: "possible" | "compensated" | "failed" | "unknown" | "irreversible";
    why?: string;
  }[];
}

/** What the shell gives a page. */
interface Shell {
  me: Me;
  /** Fetches the pulse now, and updates the page. */
  refresh(): Promise<void>;
}

interface Page {
  element: HTMLElement;
  /** Called at once, and then about every second. */
  update(pulse: Pulse): void | Promise<void>;
  keys?: Record<string, () => void>;
  /** What the kill button offers besides everything. */
  scope?: Scope;
}
