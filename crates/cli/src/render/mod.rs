//! Times, sizes, stops, runs and calls in words, for the commands that show them.

mod record;
mod screen;

use anstyle::Style;
use belay_supervisor::files::Unmerged;
use belay_supervisor::ledger::{Amounts, Code, Content, Ended, Fate, Quantity, Sent};
use belay_supervisor::text::{clip, counted};
use belay_supervisor::{RunSummary, Stop, describe};
use jiff::Timestamp;

pub use self::record::{record, record_among};
pub use self::screen::{diff, screen};
use crate::context::Context;
use crate::out::{self, BOLD, GOOD, PLAIN, REMOVED, WARN};

/// The most characters of arguments, and of a message, on a line of the log.
const BRIEF: usize = 100;

pub fn time(at: Timestamp) -> String {
    at.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

pub fn bytes(count: u64) -> String {
    bytesize::ByteSize(count).to_string()
}

pub fn microseconds(count: u64) -> String {
    match count {
        ..1_000 => format!("{count} µs"),
        1_000..1_000_000 => format!("{:.1} ms", count as f64 / 1e3),
        _ => format!("{:.1} s", count as f64 / 1e6),
    }
}

pub fn sent(sent: &Sent) -> String {
    match sent.fate {
        Fate::Answered(status) => format!("{} {} (answered {status})", sent.method, sent.url),
        Fate::Unknown => format!("{} {} (no answer)", sent.method, sent.url),
    }
}

pub fn stop(stop: &Stop) -> String {
    let by = stop.why.by.as_ref().map_or_default(|by| format!(" by {by}"));
    let at = stop.why.at.map_or_default(|at| format!(" at {}", time(at)));
    format!("{} was stopped{by}{at}{}", describe(&stop.scope), because(stop.why.reason.as_deref()))
}

fn because(reason: Option<&str>) -> String {
    reason.map_or_default(|reason| format!(": {reason}"))
}

/// What lasts of some calls: files changed, requests sent and money spent.
pub fn effects(used: &Amounts, requests: u64) -> Vec<String> {
    let files = used.count(Quantity::FilesChanged);
    let parts = [
        (files > 0).then(|| format!("changed {}", counted(files, "file"))),
        (requests > 0).then(|| format!("sent {}", counted(requests, "request"))),
        (!used.spend().is_zero()).then(|| format!("spent {}", used.spend())),
    ];
    parts.into_iter().flatten().collect()
}

pub fn runs(indent: &str, runs: &[RunSummary]) {
    let columns = [
        "run",
        "agent",
        "deployment",
        "last active",
        "calls",
        "refused",
        "files changed",
        "requests sent",
        "spent",
    ];
    let rows = runs.iter().map(|run| {
        let running =
            if run.running > 0 { format!(" +{} running", run.running) } else { String::new() };
        let cells = [
            run.agent.to_string(),
            run.deployment.clone(),
            time(run.last),
            format!("{}{running}", run.calls),
            run.refusals.to_string(),
            format!(
                "{}{}",
                run.files_changed,
                if run.unmerged_calls > 0 { " (unmerged)" } else { "" }
            ),
            run.requests_sent.to_string(),
            run.spend.to_string(),
        ];
        [(BOLD, run.id.to_string())].into_iter().chain(cells.map(|cell| (PLAIN, cell))).collect()
    });
    out::headed(indent, &columns, rows);
}

pub fn outcome(code: Option<Code>) -> (Style, String) {
    match code {
        None => (GOOD, "ok".to_owned()),
        Some(code @ (Code::PendingApproval | Code::Suggested)) => (WARN, code.to_string()),
        Some(code) => (REMOVED, code.to_string()),
    }
}

pub fn brief(content: &Content) -> String {
    match content {
        Content::Value(value) => {
            let mut given = serde_json::Value::clone(value);
            given
                .as_object_mut()
                .into_iter()
                .for_each(|fields| fields.retain(|_, field| !field.is_null()));
            clip(&given.to_string(), BRIEF).into_owned()
        }
        Content::Stored { bytes: size, .. } => format!("({} of JSON)", bytes(*size)),
    }
}

/// Something that a call was refused, and the profile line that would grant it.
pub fn denial(denial: &belay_supervisor::ledger::Denial) -> String {
    let grant = denial.grant.as_ref().map(|grant| {
        format!("; to grant it, put in the profile: {}", grant.trim().replace('\n', "  "))
    });
    format!("denied {}: {}{}", denial.target, denial.reason, grant.unwrap_or_default())
}

pub fn denials(ended: &Ended) -> Vec<String> {
    ended.denials.iter().map(denial).collect()
}

/// That a run has unmerged work, and what to do about it. `lead` says how that bears on the command.
pub fn unmerged(context: &Context, lead: &str, work: &Unmerged) {
    let Unmerged { deployment, run, agent, calls, .. } = work;
    let context = context.within(deployment);
    out::parts(&[
        (WARN, lead),
        (PLAIN, &format!("the work of {} of run {run}, by {agent}", counted(*calls, "call"))),
    ]);
    let steps = [("  review and merge it", "merge"), ("  or drop it", "discard")];
    out::next_steps(
        &steps.map(|(purpose, verb)| (purpose, context.command(format!("{verb} {run}")))),
    );
}
