//! Holding a call for a person, and waiting for their answer.

use std::time::{Duration, Instant};

use belay_files::Diff;
use belay_ledger::{
    Approval, ApprovalState, Book, Code, Decided, Held, LedgerError, Subject, digest,
};
use belay_policy::{Action, Class, Classes, HttpEntry, Tier};
use belay_sandbox::Replay;
use serde::{Deserialize, Serialize};

use super::decide::Ruling;
use super::flight::Flight;
use super::job::{Job, Runnable};
use crate::budgets::Over;
use crate::stop::Target;
use crate::supervisor::Core;
use crate::{Caller, Refusal, Request};

pub(crate) const BASIS_CHANGED: &str = "the policy, the plugin or the tier changed";

/// In place of a digest, where the preview ran to its end and had no effect.
pub(super) const NO_EFFECT: &str = "none";

/// Decisions are made in other processes, so a waiting call looks for one this often.
pub(crate) const POLL: Duration = Duration::from_millis(20);

/// What an approver is shown of a call's effect.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Shown {
    /// It needs a person before it may start.
    NotRun,
    /// Its preview ran out of a budget before it showed an effect.
    CutShort,
    /// Its preview ran to the end, and changed and sent nothing.
    NoEffect,
    /// The first read that needs a person.
    Read {
        what: String,
    },
    Files {
        diff: Diff,
    },
    Request(ShownRequest),
}

/// A request exactly as the plugin wrote it. It has not been sent.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ShownRequest {
    pub method: String,
    pub url: String,
    pub headers: Vec<(String, String)>,
    /// The names of the headers that belay will add. Their values are never shown.
    pub added: Vec<String>,
    pub body: String,
    /// The body is not UTF-8, so `body` writes its other bytes as `\xNN`.
    pub binary: bool,
}

impl ShownRequest {
    pub(super) fn of(request: &belay_sandbox::Request, url: &url::Url, entry: &HttpEntry) -> Self {
        let text = |bytes: &[u8]| {
            str::from_utf8(bytes).map_or_else(|_| bytes.escape_ascii().to_string(), str::to_owned)
        };
        Self {
            method: request.method.to_string(),
            url: url.to_string(),
            headers: request
                .headers
                .iter()
                .map(|(name, value)| (name.to_string(), text(value.as_bytes())))
                .collect(),
            added: entry
                .headers
                .iter()
                .map(|header| header.name.clone())
                .chain(entry.idempotency_key.clone())
                .collect(),
            body: text(&request.body),
            binary: str::from_utf8(&request.body).is_err(),
        }
    }
}

/// What a person is to be asked.
pub(super) struct Ask {
    pub decision: Decided,
    pub classes: Classes,
    pub needs: u8,
    pub suggestion: bool,
    pub over_budget: Vec<String>,
    pub shown: Shown,
    /// The digest of the effect shown.
    pub effect: Option<String>,
}

impl Ask {
    pub fn new(ruling: &Ruling, shown: Shown) -> Self {
        // A read class in an approval lets the call read, so it needs a question about a read.
        let asked = |class: &Class| !class.is_read() || ruling.class.is_read();
        Self {
            decision: ruling.record(),
            classes: ruling.classes.iter().filter(asked).collect(),
            needs: ruling.approvers.max(1),
            suggestion: ruling.action == Action::Suggest,
            over_budget: Vec::new(),
            effect: matches!(shown, Shown::NoEffect).then(|| NO_EFFECT.to_owned()),
            shown,
        }
    }

    pub fn to_exceed(over: &[Over], shown: Shown) -> Self {
        let over_budget: Vec<_> = over.iter().map(|over| over.label.clone()).collect();
        let rule = format!("it would exceed the budget {}", over_budget.join(" and "));
        let decision = Decided { action: Action::Ask.to_string(), class: String::new(), rule };
        Self {
            decision,
            classes: Classes::default(),
            needs: 1,
            suggestion: false,
            over_budget,
            shown,
            effect: None,
        }
    }
}

/// Names all that an approval rests on besides the call itself.
pub(super) fn basis(call: &Runnable, tier: Tier) -> String {
    digest([call.loaded.config_digest(), &call.tool.plugin.digest, tier.as_str()])
}

pub(super) fn classes(held: &Held) -> Classes {
    held.classes.iter().filter_map(|class| class.parse::<Class>().ok()).collect()
}

/// The approval that this call is a repeat for, unless that is void.
pub(super) fn awaited(
    book: &mut Book<'_>,
    job: &Job,
    run: &str,
) -> Result<Option<Box<Approval>>, LedgerError> {
    let is_void = |approval: &Approval| matches!(approval.state, ApprovalState::Void { .. });
    let waited_for =
        job.attempt.awaited.as_deref().map(|id| book.approval(id)).transpose()?.flatten();
    let key = match waited_for {
        Some(approval) if !is_void(&approval) => return Ok(Some(Box::new(approval))),
        Some(_) if job.role().approval().is_some() => return Ok(None),
        // An edit, or another effect, may have put a new approval in its place.
        voided => voided.map(|approval| approval.held.key),
    };
    let Some(run) = book.run(run)?.filter(|run| !run.awaited.is_empty()) else { return Ok(None) };
    let id =
        run.awaited.get(&key.unwrap_or_else(|| Subject::key(&job.tool_name, &job.args))).cloned();
    let approval = id.map(|id| book.approval(&id)).transpose()?.flatten();
    Ok(approval.filter(|approval| !is_void(approval)).map(Box::new))
}

/// What the agent is told while an approval is open.
pub(super) fn pending(held: &Held) -> Refusal {
    let id = &held.id;
    let refusal = match held.suggestion {
        true => Refusal::new(
            Code::Suggested,
            format!(
                "You may only suggest this call. Nothing was done; it is recorded as {id} for a person to run. Tell the user, and repeat the call later to get its result."
            ),
        ),
        false => Refusal::new(
            Code::PendingApproval,
            format!(
                "This call needs a person's approval, and nothing was done yet. Tell the user that {id} is waiting, then repeat the same call, with the same arguments, to get its result."
            ),
        ),
    };
    refusal.approval(id).detail(&held.decision.rule)
}

impl Flight {
    /// Writes up an ask for the approver. `Err` is what the agent is told instead: that the same
    /// call is pending already, or that too many are.
    pub fn write_up(
        &self,
        book: &mut Book<'_>,
        ask: Ask,
        replay: Option<&Replay>,
        id: String,
    ) -> Result<Result<Held, Refusal>, LedgerError> {
        let (subject, loaded) = (&self.subject, &self.call.loaded);
        let earlier = self.approval.as_ref().map(|approval| &approval.held);
        let own_key = || Subject::key(&subject.tool, &self.job.args);
        let key = earlier
            .map(|held| &held.key)
            .or(self.job.role().edits())
            .cloned()
            .unwrap_or_else(own_key);
        let mut open = book.open_approvals()?;
        // The approval that the call came with is about to be void, so it cannot be shared.
        open.retain(|Approval { held, .. }| {
            held.subject.agent == subject.agent && earlier.is_none_or(|it| it.id != held.id)
        });
        let basis = basis(&self.call, self.seen.lock().standing.tier);
        let same = |held: &Held| {
            held.key == key
                && held.subject.run == subject.run
                && held.basis == basis
                && held.args == self.job.args
        };
        if let Some(same) = open.iter().find(|approval| same(&approval.held)) {
            return Ok(Err(pending(&same.held)));
        }
        let limits = loaded.approvals();
        open.retain(|approval| {
            matches!(approval.state, ApprovalState::Pending)
                && self.job.role().replaces() != Some(&approval.held.id)
        });
        if open.len() as u64 >= limits.max_pending {
            let wait = open
                .first()
                .map(|oldest| oldest.held.expires.duration_since(book.now()).unsigned_abs());
            let message = format!(
                "{} calls already wait for a person, which is the most there may be. Wait until some are decided.",
                open.len()
            );
            return Ok(Err(Refusal::new(Code::RateLimited, message).retry_after(wait)));
        }

        // What an earlier approval of this call allowed must still be allowed when it runs again.
        let reads = earlier.map(classes).unwrap_or_default().iter().filter(|it| it.is_read());
        let effects = self.call.tool.classes.iter().filter(|class| !class.is_read());
        let classes = ask.classes | reads.chain(effects).collect::<Classes>();
        let mut over_budget =
            [ask.over_budget.as_slice(), &self.over_budget, self.waived()].concat();
        over_budget.sort_unstable();
        over_budget.dedup();
        let mut untrusted =
            book.run(&subject.run)?.map(|run| run.untrusted.clone()).unwrap_or_default();
        let seen = self.seen.lock();
        untrusted.extend(
            seen.untrusted
                .iter()
                .filter(|source| !untrusted.contains(source))
                .cloned()
                .collect::<Vec<_>>(),
        );
        let context = seen.standing.run.context.clone();
        drop(seen);
        Ok(Ok(Held {
            id,
            subject: subject.clone(),
            args: self.job.args.clone(),
            key,
            basis,
            undo: self.undo_in_words(&ask.shown),
            shown: book.store_value(&serde_json::to_value(&ask.shown)?)?,
            effect: ask.effect,
            replay: replay
                .map(|replay| book.store_value(&serde_json::to_value(replay)?))
                .transpose()?,
            decision: ask.decision,
            classes: classes.iter().map(|class| class.to_string()).collect(),
            needs: ask.needs,
            suggestion: ask.suggestion,
            over_budget,
            amount: self.call.amount.map(|amount| amount.decimal()),
            price: Some(self.price().decimal()).filter(|price| !price.is_zero()),
            currency: loaded.currency().to_owned(),
            context,
            untrusted,
            claim: self.job.attempt.request.reason.clone(),
            trace: self.job.trace,
            expires: book.now().checked_add(limits.expiry).unwrap_or(jiff::Timestamp::MAX),
        }))
    }

    fn undo_in_words(&self, shown: &Shown) -> String {
        match (shown, self.call.tool.undo.as_ref()) {
            (Shown::Files { .. }, _) => "Yes: a rollback restores the files.".to_owned(),
            (Shown::Request(_), Some(undo)) => {
                format!("A request cannot be unsent, but {} can compensate for it.", undo.tool)
            }
            (Shown::Request(_), None) => {
                "No: a request cannot be unsent, and no tool compensates for it.".to_owned()
            }
            (Shown::Read { .. }, _) => "No: the agent keeps what it has read.".to_owned(),
            _ => "No effect is shown, so there is nothing to undo yet.".to_owned(),
        }
    }
}

/// Waits until a held call's approval has moved on. `Err` is the caller's answer if it has not.
pub(super) async fn wait(
    core: &Core,
    caller: &Caller,
    request: &Request,
    since: Instant,
    held: &Refusal,
) -> Result<(), Refusal> {
    let agents_own = || Some(core.loaded().ok()?.agent(&caller.agent)?.hold);
    let hold = request.hold.or_else(agents_own).unwrap_or_default();
    let id = held.approval.as_deref().unwrap_or_default();
    while let Some(left) = hold.checked_sub(since.elapsed()).filter(|left| !left.is_zero()) {
        if tokio::time::timeout(left.min(POLL), request.cancel.cancelled()).await.is_ok() {
            return Err(Refusal::cancelled());
        }
        let Some(approval) = core.ledger.read(|book| book.approval(id))? else { break };
        if core.state.flags.stops(&Target::of(&core.name, &approval.held.subject)) {
            return Err(Refusal::stopped());
        }
        if !matches!(approval.state, ApprovalState::Pending | ApprovalState::Running { .. }) {
            return Ok(());
        }
    }
    Err(held.clone())
}
