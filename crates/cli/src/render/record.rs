//! A record of the audit trail, as a line of the log.

use anstyle::Style;
use belay_supervisor::describe;
use belay_supervisor::ledger::{Effect, Event};
use belay_supervisor::text::{clip, counted};
use belay_supervisor::watch::Logged;

use super::{BRIEF, because, brief, denials, effects, outcome, time};
use crate::out::{self, BAD, BOLD, DIM, GOOD, PLAIN, REMOVED, WARN};

/// A record's kind, styled, and the rest in words.
fn event(event: &Event) -> ((Style, String), String) {
    let kind = |style, word: &str| (style, word.to_owned());
    match event {
        Event::Call(ended) => {
            let subject = &ended.subject;
            let did = effects(&ended.used, ended.sent.len() as u64)
                .into_iter()
                .map(|did| format!(", {did}"));
            (
                outcome(ended.code),
                format!(
                    "{} {} {} {}{}",
                    subject.call,
                    subject.agent,
                    subject.tool,
                    brief(&ended.args),
                    did.collect::<String>()
                ),
            )
        }
        Event::Start(started) => (
            kind(DIM, "start"),
            format!("{} {} {}", started.subject.call, started.subject.agent, started.subject.tool),
        ),
        Event::Reserve { call, .. } => (kind(DIM, "reserve"), call.to_string()),
        Event::Read { call, private, untrusted, .. } => {
            let private = private.then(|| "private data".to_owned());
            let read: Vec<_> = private.into_iter().chain(untrusted.iter().cloned()).collect();
            (kind(DIM, "read"), format!("{call} {}", read.join(", ")))
        }
        Event::Effect(record) => {
            let what = match &record.effect {
                Effect::Files { count, unmerged: true, .. } => {
                    format!("may change {} at the merge", counted(*count, "path"))
                }
                Effect::Files { count, .. } => format!("may change {}", counted(*count, "path")),
                Effect::Request { method, url, .. } => format!("may send {method} {url}"),
            };
            let approvers = if record.approvers.is_empty() {
                String::new()
            } else {
                format!(", approved by {}", record.approvers.join(" and "))
            };
            (
                kind(DIM, "effect"),
                format!("{} {what} ({}){approvers}", record.subject.call, record.decision.rule),
            )
        }
        Event::Created { deployment, .. } => {
            (kind(DIM, "created"), format!("the ledger of {deployment}"))
        }
        Event::Config { path, digest, .. } => (
            kind(DIM, "config"),
            format!("{} is now {}", path.display(), digest.get(..12).unwrap_or(digest)),
        ),
        Event::Run(run) => (
            kind(DIM, "run"),
            format!(
                "{} opened for {}{}",
                run.run,
                run.agent,
                run.context.as_ref().map_or_default(|it| format!(" in context {it}"))
            ),
        ),
        Event::Charge { agent, amount, uncovered, note, .. } => {
            let over = if uncovered.is_zero() {
                String::new()
            } else {
                format!(", and {uncovered} more that no budget covered")
            };
            (
                kind(PLAIN, "charge"),
                format!("{agent} spent {amount}{over}{}", because(note.as_deref())),
            )
        }
        Event::Held(held) => (
            kind(WARN, "held"),
            format!(
                "{} {} {}: {}",
                held.id, held.subject.agent, held.subject.tool, held.decision.rule
            ),
        ),
        Event::Approved { approval, subject, by, .. } => {
            (kind(GOOD, "approved"), format!("{approval} {} by {by}", subject.tool))
        }
        Event::Denied { approval, subject, by, reason, .. } => (
            kind(REMOVED, "denied"),
            format!("{approval} {} by {by}{}", subject.tool, because(reason.as_deref())),
        ),
        Event::Expired { approval } => (kind(DIM, "expired"), approval.clone()),
        Event::Voided { approval, why } => (kind(DIM, "void"), format!("{approval}: {why}")),
        Event::Answered { approval } => (kind(DIM, "answered"), approval.clone()),
        Event::Tier { agent, from, to, by, reason } => {
            (kind(BOLD, "tier"), format!("{agent} went from T{from} to T{to}, by {by}: {reason}"))
        }
        Event::Scheduled { agent, schedule, by, .. } => {
            let periods = [
                ("drill", Some(schedule.drill)),
                ("review", schedule.review),
                ("gate", schedule.gate),
            ];
            let every = |(what, period): (_, Option<_>)| {
                Some(format!("a {what} every {}", humantime::format_duration(period?)))
            };
            let periods: Vec<_> = periods.into_iter().filter_map(every).collect();
            (kind(DIM, "schedule"), format!("{agent} needs {}, by {by}", periods.join(", ")))
        }
        Event::Gate(gate) => {
            let (style, verdict) =
                if gate.verdict.passes() { (GOOD, "passed") } else { (BAD, "did not pass") };
            let accepted =
                gate.reason.as_ref().map(|why| format!("; accepted by {}: {why}", gate.by));
            (
                kind(style, "gate"),
                format!(
                    "{} {verdict}: {}{}",
                    gate.agent,
                    gate.summary,
                    accepted.unwrap_or_default()
                ),
            )
        }
        Event::SignOff(it) => (
            kind(GOOD, "sign-off"),
            format!(
                "{} of {}, by {}{}",
                counted(it.effects, "effect"),
                it.agent,
                it.by,
                because(it.note.as_deref())
            ),
        ),
        Event::ThreatReview(it) => (
            kind(GOOD, "threat review"),
            format!("{} reviewed {} for {}, says {}", it.reviewer, it.document, it.agent, it.by),
        ),
        Event::Stop { scope, by, reason, .. } => (
            kind(BAD, "stop"),
            format!("{} by {by}{}", describe(scope), because(reason.as_deref())),
        ),
        Event::Resume { scope, by, reason, .. } => (
            kind(GOOD, "resume"),
            format!("{} by {by}{}", describe(scope), because(reason.as_deref())),
        ),
        Event::Alert(alert) => (
            kind(BAD, "alert"),
            format!("{} ({}): {} {}", alert.signal, alert.action, alert.agent, alert.message),
        ),
        Event::Cleared { agent, by, reason } => (
            kind(GOOD, "cleared"),
            format!("the hold on {agent}, by {by}{}", because(reason.as_deref())),
        ),
        Event::Rollback { call, of, paths, by } => (
            kind(BOLD, "rollback"),
            format!("{call} of {of}, {}, by {by}", counted(*paths, "path")),
        ),
        Event::Merge { call, run, paths, by, .. } => (
            kind(BOLD, "merge"),
            format!("{call} of run {run}, {}, by {by}", counted(*paths, "path")),
        ),
        Event::Discard { run, calls, by, .. } => (
            kind(BOLD, "discard"),
            format!("the work of {} of run {run}, by {by}", counted(*calls, "call")),
        ),
        Event::Recovered { summary, .. } => (kind(WARN, "recovered"), summary.clone()),
        Event::Compensation { of, call, by } => {
            (kind(BOLD, "compensation"), format!("{call} for {of}, by {by}"))
        }
        Event::Drill { passed, summary, .. } => {
            (kind(if *passed { GOOD } else { BAD }, "drill"), summary.clone())
        }
        Event::Access(access) => (kind(BOLD, "access"), access.to_string()),
        Event::Collected { before, by } => {
            (kind(DIM, "gc"), format!("of what was kept before {}, by {by}", time(*before)))
        }
    }
}

/// One record, on a line of its own and more for a refusal.
pub fn record(logged: &Logged) {
    record_among(logged, false);
}

/// The same, with its deployment if there are `others`.
pub fn record_among(Logged { deployment, entry }: &Logged, others: bool) {
    let ((style, kind), words) = event(&entry.record.event);
    let words = if others { format!("{deployment}: {words}") } else { words };
    out::parts(&[
        (DIM, &time(entry.record.at)),
        (style, &format!("  {kind:<16} ")),
        (PLAIN, &words),
    ]);
    if let Event::Call(ended) = &entry.record.event {
        let why = ended
            .detail
            .as_ref()
            .or(ended.message.as_ref())
            .map(|why| clip(why, 2 * BRIEF).into_owned());
        let why = why.filter(|_| ended.denials.is_empty());
        why.into_iter()
            .chain(denials(ended))
            .for_each(|line| out::parts(&[(PLAIN, &" ".repeat(38)), (DIM, &line)]));
    }
}
