//! The ledger as one transaction sees it.

use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::audit::link;
use crate::content::sha256;
use crate::error::{LedgerError, Result};
use crate::fleet::STOPS;
use crate::ledger::FLEET_SNAPSHOT_EVERY;
use crate::store::{Row, Store};
use crate::view::{View, charge_key, compensation_key, scope_key};
use crate::{
    Agent, Amounts, Approval, ApprovalState, Code, Content, Ended, Entry, Event, Held, Member,
    OpenCall, Quantity, Record, Root, Run, Window,
};

/// Most records fit in this many bytes.
const USUAL_RECORD: usize = 1024;

/// The ledger's state at one instant. In a write transaction no other process can change it, so
/// whatever is checked here still holds when the records are appended.
pub struct Book<'a> {
    pub(crate) store: &'a dyn Store,
    pub(crate) view: &'a mut View,
    pub(crate) now: Timestamp,
    pub(crate) began: Instant,
    /// The number of the next record.
    pub(crate) next: u64,
    /// This process's node, in a fleet.
    pub(crate) node: Option<&'a str>,
}

impl Book<'_> {
    /// The time of this transaction. It never runs backwards, whatever the clock does.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// When this transaction had taken its locks.
    pub fn began(&self) -> Instant {
        self.began
    }

    pub fn root(&self) -> &Root {
        &self.view.root
    }

    /// The number up to which every record can be seen. To follow the trail, ask next for what
    /// comes after this. In a fleet, numbers rise in jumps.
    pub fn last_seq(&self) -> u64 {
        self.view.position.settled
    }

    /// How many records there are.
    pub fn records(&self) -> u64 {
        self.view.head.records
    }

    /// This process's node, if the ledger is a fleet's.
    pub fn node(&self) -> Option<&str> {
        self.node
    }

    /// The processes of the fleet that hold a lease, or did in the last day.
    pub fn members(&self) -> Result<Vec<Member>> {
        self.store.members()
    }

    /// Wakes every process of the fleet when this transaction commits.
    pub fn ring(&mut self) -> Result<()> {
        self.store.ring()
    }

    /// An id for what the next record introduces. It holds that record's number, so that it can
    /// be found with no index, and the ledger's mark, so that deployments never share one.
    pub fn next_id(&self, prefix: char) -> String {
        format!("{prefix}{}-{}", self.next, self.mark())
    }

    /// An id for what the record after the next one introduces.
    pub fn id_after_next(&self, prefix: char) -> String {
        format!("{prefix}{}-{}", self.next + 1, self.mark())
    }

    pub(crate) fn mark(&self) -> &str {
        self.view.root.key.get(..5).unwrap_or_default()
    }

    pub fn append(&mut self, event: Event) -> Result<()> {
        let record = Record { at: self.now, event };
        let mut body = Vec::with_capacity(USUAL_RECORD);
        serde_json::to_writer(&mut body, &record)?;
        let (seq, node) = (self.next, self.node.unwrap_or_default());
        let hash =
            link(&self.view.head.chains.get(node).copied().unwrap_or_default().0, seq, &body);
        let row = Row { seq, node, notable: record.event.is_notable(), hash: &hash, body: &body };
        self.store.append(&mut self.view.position, row)?;
        self.next += 1;
        if let (Some(_), Event::Stop { scope, .. } | Event::Resume { scope, .. }) =
            (self.node, &record.event)
            && !scope.is_for_own_agent()
        {
            let scope = serde_json::to_string(&scope.within_deployment())?;
            let in_force = matches!(record.event, Event::Stop { .. });
            self.store.set_document(STOPS, &scope, seq, in_force.then_some(&scope))?;
            self.ring()?;
        }
        self.view.apply(self.store, seq, node, hash, &record)
    }

    /// Stores the text that [`Content::of`] gave for a large value.
    pub fn keep(&mut self, content: &Content, text: Option<&str>) -> Result<()> {
        match (content, text) {
            (Content::Stored { sha256, .. }, Some(text)) => {
                self.store.put_content(sha256, self.next, text)
            }
            _ => Ok(()),
        }
    }

    pub fn store_value(&mut self, value: &Value) -> Result<Content> {
        let (content, text) = Content::of(value);
        self.keep(&content, text.as_deref())?;
        Ok(content)
    }

    /// The value behind a record's content, unless it was never kept or has been collected.
    pub fn value(&self, content: &Content) -> Result<Option<Value>> {
        let digest = match content {
            Content::Value(value) => return Ok(Some(Value::clone(value))),
            Content::Stored { sha256, .. } => sha256,
        };
        let Some(text) = self.store.content(digest)? else { return Ok(None) };
        if sha256(&text) != *digest {
            return Err(LedgerError::Damaged(format!("the content {digest} was altered")));
        }
        Ok(Some(serde_json::from_str(&text)?))
    }

    /// Drops the large values that no record from `seq` on needs, and counts them.
    pub fn drop_contents_before(&mut self, seq: u64) -> Result<usize> {
        self.store.drop_contents_before(seq)
    }

    pub fn agent(&mut self, name: &str) -> Result<&Agent> {
        static NEW: std::sync::LazyLock<Agent> = std::sync::LazyLock::new(Agent::default);
        Ok(self.view.agents.peek(self.store, name)?.map_or(&*NEW, |agent| agent))
    }

    pub fn run(&mut self, id: &str) -> Result<Option<&Run>> {
        Ok(self.view.runs.peek(self.store, id)?.map(|run| &*run))
    }

    /// The runs that were active last, newest first. With `since`, only those active since then
    /// or still running.
    pub fn runs(&mut self, limit: usize, since: Option<Timestamp>) -> Result<Vec<Run>> {
        let from = since.map_or(Ok(0), |since| self.first_seq_at(since))?;
        // One snapshot stamps all its runs alike, so ask for a snapshot's worth more.
        let mut ids = self.view.runs.recent_keys(
            self.store,
            from,
            limit.saturating_add(FLEET_SNAPSHOT_EVERY as usize),
        )?;
        ids.extend(self.root().open_calls.values().map(|call| call.subject.run.to_string()));
        let mut runs = Vec::new();
        for id in ids {
            let run = self.run(&id)?;
            runs.extend(
                run.filter(|run| run.last_seq >= from || run.calls_in_flight() > 0).cloned(),
            );
        }
        runs.sort_by_key(|run| std::cmp::Reverse(run.last_seq));
        runs.truncate(limit);
        Ok(runs)
    }

    /// What an agent used in a window. With no agent, the whole deployment.
    pub fn used(&mut self, agent: Option<&str>, window: Window) -> Result<Amounts> {
        scope_key(&mut self.view.scratch, agent.unwrap_or(""), "");
        let series = self.view.series.peek(self.store, &self.view.scratch)?;
        Ok(series.map(|it| *it.used(window, self.now.as_microsecond())).unwrap_or_default())
    }

    /// What an agent used since a time, to within a sixtieth of the window that reaches it.
    pub fn used_since(&mut self, agent: &str, since: Timestamp) -> Result<Amounts> {
        scope_key(&mut self.view.scratch, agent, "");
        let (now, since) = (self.now.as_microsecond(), since.as_microsecond());
        let mut used = Amounts::default();
        if let Some(series) = self.view.series.peek(self.store, &self.view.scratch)? {
            let buckets = series.buckets(Window::reaching(now - since), now);
            buckets.filter(|bucket| bucket.first >= since).for_each(|bucket| used += &bucket.used);
        }
        Ok(used)
    }

    /// An agent's use over a rolling window in up to 61 steps, oldest first, each with the time of
    /// its first use. Idle stretches are left out.
    pub fn history(&mut self, agent: &str, window: Window) -> Result<Vec<(Timestamp, Amounts)>> {
        scope_key(&mut self.view.scratch, agent, "");
        let series = self.view.series.peek(self.store, &self.view.scratch)?;
        let now = self.now.as_microsecond();
        let buckets = series.into_iter().flat_map(|series| series.buckets(window, now));
        let at = |micros| Timestamp::from_microsecond(micros).unwrap_or_default();
        Ok(buckets.map(|bucket| (at(bucket.first), bucket.used)).collect())
    }

    /// An approval as it stands now: one whose time has passed is expired, recorded or not.
    pub fn approval(&mut self, id: &str) -> Result<Option<Approval>> {
        let mut approval = self.view.approvals.peek(self.store, id)?.cloned();
        if let Some(approval) = &mut approval
            && approval.is_open()
            && approval.held.expires <= self.now
        {
            approval.state = ApprovalState::Expired;
        }
        Ok(approval)
    }

    /// The approvals that are pending or granted, oldest first.
    pub fn open_approvals(&mut self) -> Result<Vec<Approval>> {
        let mut open = Vec::new();
        for id in self.view.root.open_approvals.clone() {
            open.extend(self.approval(&id)?.filter(Approval::is_open));
        }
        open.sort_by_key(|approval| approval.held_at);
        Ok(open)
    }

    /// Records the end of the approvals whose time has passed.
    pub fn expire_approvals(&mut self) -> Result<()> {
        for id in self.view.root.open_approvals.clone() {
            if self.approval(&id)?.is_some_and(|approval| !approval.is_open()) {
                self.append(Event::Expired { approval: id })?;
            }
        }
        Ok(())
    }

    /// Voids the open approvals that `covers` picks, and counts them.
    pub fn void_approvals(&mut self, why: &str, covers: impl Fn(&Held) -> bool) -> Result<usize> {
        let mut open = self.open_approvals()?;
        open.retain(|approval| covers(&approval.held));
        for approval in &open {
            self.append(Event::Voided { approval: approval.held.id.clone(), why: why.to_owned() })?;
        }
        Ok(open.len())
    }

    /// Ends the calls that nothing will ever settle. Nobody knows how far they came, so each is
    /// charged all that it reserved, and each of its requests has an unknown fate.
    pub fn settle_abandoned(
        &mut self,
        mut abandoned: impl FnMut(&OpenCall) -> bool,
    ) -> Result<usize> {
        let open = self.view.root.open_calls.values();
        let calls: Vec<OpenCall> = open.filter(|call| abandoned(call)).cloned().collect();
        let count = calls.len();
        for call in calls {
            let code = if call.sent.is_empty() { Code::Unavailable } else { Code::OutcomeUnknown };
            let ran = !call.sent.is_empty() || call.reserved[Quantity::FilesChanged] > 0;
            self.append(Event::Call(Box::new(Ended {
                code: Some(code),
                message: Some("The call was interrupted before its end was recorded.".to_owned()),
                approval: call.approval,
                ran,
                in_doubt: !ran,
                used: call.reserved,
                sent: call.sent,
                ..Ended::new(call.subject, call.args, call.trace)
            })))?;
        }
        Ok(count)
    }

    fn keyed_entry(&mut self, key: &str) -> Result<Option<Entry>> {
        match self.view.keys.peek(self.store, key)?.copied() {
            Some(seq) => self.entry(seq),
            None => Ok(None),
        }
    }

    /// The charge that was made under an idempotency key.
    pub fn charge(&mut self, agent: &str, key: &str) -> Result<Option<Entry>> {
        self.keyed_entry(&charge_key(agent, key))
    }

    /// The call that last tried to compensate `call`.
    pub fn compensation(&mut self, call: &str) -> Result<Option<Arc<str>>> {
        Ok(match self.keyed_entry(&compensation_key(call))?.map(|entry| entry.record.event) {
            Some(Event::Compensation { call, .. }) => Some(call),
            _ => None,
        })
    }

    /// Working state that decides nothing and is no part of the audit trail, such as how far a
    /// webhook has been served.
    pub fn note<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.store.document("note", key)
    }

    pub fn put_note(&mut self, key: &str, value: &impl Serialize) -> Result<()> {
        self.store.put_document("note", key, self.last_seq(), value)
    }

    pub fn drop_note(&mut self, key: &str) -> Result<()> {
        self.store.set_document("note", key, 0, None)
    }
}
