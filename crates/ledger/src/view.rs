//! The fold from records to state, and its snapshots.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::cache::Cache;
use crate::error::{LedgerError, Result};
use crate::series::{Series, Tally};
use crate::store::{Hash, Position, Store};
use crate::{
    Agent, Amounts, Approval, ApprovalState, Claim, Code, Effect, Ended, Event, Fate, FirstUse,
    OpenCall, Quantity, Record, RecordedStop, Root, Run, Sent, Subject, is_own_agent,
    money_to_units,
};

/// How many of each an agent or a run remembers, so that neither grows with its traffic.
const FAILURES_KEPT: usize = 200;
const HOSTS_KEPT: usize = 2000;
pub const SOURCES_KEPT: usize = 10;

/// How far the fold has come.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Head {
    /// The highest number of a record.
    pub seq: u64,
    pub records: u64,
    pub at: Timestamp,
    /// The hash of each node's last record.
    pub chains: BTreeMap<String, Tip>,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Tip(#[serde(with = "hex")] pub Hash);

/// The name of a series. An empty agent or tool stands for all.
pub(crate) fn scope_key(key: &mut String, agent: &str, tool: &str) {
    key.clear();
    key.extend([agent, "/", tool]);
}

pub(crate) struct View {
    pub head: Head,
    pub position: Position,
    /// How many records the snapshot that it is based on holds.
    pub snapshot_records: u64,
    /// The time of the record that is being folded in.
    at: Timestamp,
    pub root: Root,
    pub agents: Cache<Agent>,
    pub runs: Cache<Run>,
    pub approvals: Cache<Approval>,
    pub series: Cache<Series>,
    /// For each scope budget, when each value was last used.
    pub marks: Cache<BTreeMap<String, i64>>,
    /// For each rate, the time from which it is free again.
    pub rates: Cache<u64>,
    /// For each idempotency key and compensated call, the record that dealt with it.
    pub keys: Cache<u64>,
    /// It has one entry, which only a process that serves or issues credentials ever loads.
    pub roster: Cache<crate::Roster>,
    /// Reused for series names, which a call needs dozens of.
    pub scratch: String,
}

impl View {
    /// Starts from the stored snapshot. Entries that are not cached yet come from there too, so a
    /// view that is based on an older one would count some records twice, and must be dropped.
    pub fn load(store: &dyn Store) -> Result<Self> {
        let head: Head = store.document("head", "")?.unwrap_or_default();
        Ok(Self {
            position: Position { snapshot: head.seq, settled: head.seq, ..Position::default() },
            snapshot_records: head.records,
            at: head.at,
            head,
            root: store.document("root", "")?.unwrap_or_default(),
            agents: Cache::new("agent"),
            runs: Cache::new("run"),
            approvals: Cache::new("approval"),
            series: Cache::new("series"),
            marks: Cache::new("marks"),
            rates: Cache::new("rate"),
            keys: Cache::new("key"),
            roster: Cache::new("roster"),
            scratch: String::new(),
        })
    }

    /// Folds in what other processes have appended, and gives the number of the next record.
    pub fn catch_up(&mut self, store: &dyn Store) -> Result<u64> {
        let mut position = std::mem::take(&mut self.position);
        let next = store.catch_up(&mut position, &mut |row| {
            let damaged = || LedgerError::Damaged(format!("record {} cannot be read", row.seq));
            let record = serde_json::from_slice(row.body).map_err(|_| damaged())?;
            self.apply(
                store,
                row.seq,
                row.node,
                row.hash.try_into().map_err(|_| damaged())?,
                &record,
            )?;
            Ok(ControlFlow::Continue(()))
        });
        self.position = position;
        next
    }

    pub fn snapshot(&mut self, store: &dyn Store) -> Result<()> {
        let seq = self.head.seq;
        store.put_document("head", "", seq, &self.head)?;
        store.put_document("root", "", seq, &self.root)?;
        self.agents.write_back(store, seq)?;
        self.runs.write_back(store, seq)?;
        self.approvals.write_back(store, seq)?;
        self.series.write_back(store, seq)?;
        self.marks.write_back(store, seq)?;
        self.rates.write_back(store, seq)?;
        self.keys.write_back(store, seq)?;
        self.roster.write_back(store, seq)?;
        (self.position.snapshot, self.snapshot_records) = (seq, self.head.records);
        Ok(())
    }

    /// Folds in the next record.
    pub fn apply(
        &mut self,
        store: &dyn Store,
        seq: u64,
        node: &str,
        hash: Hash,
        record: &Record,
    ) -> Result<()> {
        let (at, head) = (record.at, &mut self.head);
        (head.seq, head.records, head.at, self.at) =
            (head.seq.max(seq), head.records + 1, head.at.max(at), at);
        match head.chains.get_mut(node) {
            Some(tip) => *tip = Tip(hash),
            None => head.chains.extend([(node.to_owned(), Tip(hash))]),
        }
        self.root.totals.count(&record.event);
        match &record.event {
            Event::Created { deployment, key } => {
                self.root.deployment.clone_from(deployment);
                self.root.key.clone_from(key);
            }
            Event::Config { path, digest, agents } => {
                self.root.agents.extend(agents.iter().cloned());
                self.root.config = Some(path.clone());
                self.root.config_digest.clone_from(digest);
                self.root.config_seq = seq;
            }
            // Two agents on two nodes can open one id at once, and each node folds its own first.
            // The lower number wins on all of them, and the other agent is refused from then on.
            Event::Run(opened) if self.runs.peek(store, &opened.run)?.is_some() => {
                if let Some(run) =
                    self.runs.edit(store, &opened.run)?.filter(|run| seq < run.first_seq)
                {
                    (run.opened, run.since, run.first_seq) = (Arc::new(opened.clone()), at, seq);
                }
            }
            Event::Run(opened) => {
                let opened = Arc::new(opened.clone());
                let agent = self.agent(store, &opened.agent)?;
                if let Some(slot) = &opened.slot {
                    agent.open_runs.insert(slot.clone(), opened.run.clone());
                }
                let run = Run { opened, since: at, last: at, first_seq: seq, ..Run::default() };
                self.runs.insert(&run.opened.run.clone(), run);
            }
            Event::Start(started) => {
                let call = started.subject.call.clone();
                if let Some(id) = &started.approval {
                    self.close_approval(
                        store,
                        id,
                        ApprovalState::Running { call: call.to_string() },
                    )?;
                }
                let open = OpenCall {
                    subject: started.subject.clone(),
                    args: started.args.clone(),
                    trace: started.trace,
                    process: started.process.clone(),
                    since: at,
                    reserved: Amounts::default(),
                    approval: started.approval.clone(),
                    sent: Vec::new(),
                };
                self.root.open_calls.insert(call.clone(), open);
                self.reserve(store, &call, &started.claim)?;
            }
            Event::Reserve { call, claim } => self.reserve(store, call, claim)?,
            Event::Read { run, private, untrusted, .. } => {
                note_reads(self.runs.edit_or_default(store, run)?, *private, untrusted);
            }
            Event::Effect(effect) => {
                self.reserve(store, &effect.subject.call, &effect.claim)?;
                let open = self.root.open_calls.get_mut(&effect.subject.call);
                if let (Some(open), Effect::Request { method, url, keyed, .. }) =
                    (open, &effect.effect)
                {
                    open.sent.push(Sent {
                        method: method.clone(),
                        url: url.clone(),
                        fate: Fate::Unknown,
                        keyed: *keyed,
                    });
                }
            }
            Event::Call(ended) => self.end(store, ended)?,
            Event::Charge { agent, run, amount, uncovered, key, .. } => {
                // All of it is spent, and a wider budget must see what a tighter one had no room for.
                let spent = money_to_units(*amount).saturating_add(money_to_units(*uncovered));
                let used = Amounts::of(Quantity::Spend, spent);
                self.each_tally(store, [agent, run, ""], Some(&used), |_| ())?;
                if let Some(key) = key {
                    self.keys.insert(&charge_key(agent, key), seq);
                }
            }
            Event::Held(held) => {
                self.agent(store, &held.subject.agent)?.trust.asked(held);
                self.root.open_approvals.insert(held.id.clone());
                let run = self.runs.edit_or_default(store, &held.subject.run)?;
                run.awaited.insert(held.key.clone(), held.id.clone());
                let approval = Approval {
                    held: (**held).clone(),
                    held_at: at,
                    approvers: Vec::new(),
                    identities: Vec::new(),
                    decided_at: None,
                    state: ApprovalState::Pending,
                };
                self.approvals.insert(&held.id, approval);
            }
            Event::Approved { approval, by, identity, .. } => {
                if let Some(approval) = self.approvals.edit(store, approval)? {
                    approval.add_approver(by, identity, at);
                }
            }
            Event::Denied { approval, by, reason, .. } => {
                let denied = ApprovalState::Denied { by: by.clone(), reason: reason.clone() };
                self.close_approval(store, approval, denied)?;
            }
            Event::Expired { approval } => {
                self.close_approval(store, approval, ApprovalState::Expired)?
            }
            Event::Voided { approval, why } => {
                self.close_approval(store, approval, ApprovalState::Void { why: why.clone() })?;
                self.stop_awaiting(store, approval)?;
            }
            Event::Answered { approval } => self.stop_awaiting(store, approval)?,
            Event::Tier { agent, to, .. } => {
                let agent = self.agent(store, agent)?;
                (agent.tier, agent.trust.last_tier) = (*to, seq);
            }
            Event::Scheduled { agent, schedule, .. } => {
                let drilled = self.root.drill.map_or(at, |(drilled, _)| drilled);
                self.agent(store, agent)?.trust.scheduled(*schedule, drilled, at);
            }
            Event::Gate(gate) => self.agent(store, &gate.agent)?.trust.gated(gate, seq, at),
            Event::SignOff(it) => self.agent(store, &it.agent)?.trust.signed_off(it, seq, at),
            Event::ThreatReview(it) => self.agent(store, &it.agent)?.trust.threat_review = seq,
            Event::Alert(alert) => {
                let agent = self.agent(store, &alert.agent)?;
                agent.episodes.retain(|_, until| until.is_none_or(|until| until > at));
                agent.episodes.insert(alert.episode.clone(), alert.until);
                if alert.holds {
                    agent.hold = Some(alert.message.clone());
                }
            }
            Event::Cleared { agent, .. } => {
                self.agent(store, agent)?.hold = None;
                self.count_afresh(store, agent)?;
            }
            Event::Stop { scope, by, reason, .. } => {
                let scope = scope.within_deployment();
                if !scope.is_for_own_agent()
                    && self.root.stops.iter().all(|stop| stop.scope != scope)
                {
                    self.root.stops.push(RecordedStop {
                        scope,
                        by: by.clone(),
                        reason: reason.clone(),
                        at,
                    });
                }
            }
            Event::Resume { scope, .. } => {
                self.root.stops.retain(|stop| stop.scope != scope.within_deployment());
                let mut agents = self.root.agents.clone();
                agents.retain(|name| scope.agent.as_deref().is_none_or(|agent| agent == &**name));
                if let Some(run) = &scope.run {
                    let run = self.runs.peek(store, run)?;
                    agents.retain(|name| run.as_ref().is_some_and(|run| run.opened.agent == *name));
                }
                agents.iter().try_for_each(|agent| self.count_afresh(store, agent))?;
            }
            Event::Access(access) => self.roster.edit_or_default(store, "")?.apply(access, at),
            Event::Compensation { of, .. } => self.keys.insert(&compensation_key(of), seq),
            Event::Drill { passed, .. } => {
                (self.root.drill, self.root.drill_seq) = (Some((at, *passed)), seq);
                for agent in self.root.agents.clone() {
                    self.agent(store, &agent)?.trust.drilled(*passed, at);
                }
            }
            Event::Merge { .. } | Event::Discard { .. } => {}
            Event::Rollback { .. } | Event::Recovered { .. } | Event::Collected { .. } => {}
        }
        if let Some(run) = record.event.run()
            && let Some(run) = self.runs.edit(store, run)?
        {
            (run.last, run.last_seq) = (run.last.max(at), run.last_seq.max(seq));
        }
        Ok(())
    }

    fn agent(&mut self, store: &dyn Store, name: &Arc<str>) -> Result<&mut Agent> {
        if !self.root.agents.contains(name) {
            self.root.agents.insert(name.clone());
        }
        self.agents.edit_or_default(store, name)
    }

    /// A person has seen what the agent did so far, so alerts count from here.
    fn count_afresh(&mut self, store: &dyn Store, agent: &Arc<str>) -> Result<()> {
        let now = self.head.at;
        self.agent(store, agent)?.cleared = Some(now);
        scope_key(&mut self.scratch, agent, "");
        self.series.edit_or_default(store, &self.scratch)?.split = now.as_microsecond();
        Ok(())
    }

    /// Visits every tally that an agent's call of a tool in a run counts towards, after adding
    /// what it `used`.
    fn each_tally(
        &mut self,
        store: &dyn Store,
        [agent, run, tool]: [&str; 3],
        used: Option<&Amounts>,
        visit: impl Fn(&mut Tally),
    ) -> Result<()> {
        let now = self.at.as_microsecond();
        let run = self.runs.edit_or_default(store, run)?;
        for tool in std::iter::once("").chain(Some(tool).filter(|tool| !tool.is_empty())) {
            for agent in ["", agent].into_iter().skip(is_own_agent(agent).into()) {
                scope_key(&mut self.scratch, agent, tool);
                let series = self.series.edit_or_default(store, &self.scratch)?;
                used.inspect(|used| series.add(now, used));
                visit(&mut series.tally);
            }
            if !run.tallies.contains_key(tool) {
                run.tallies.insert(tool.to_owned(), Tally::default());
            }
            if let Some(tally) = run.tallies.get_mut(tool) {
                used.inspect(|used| tally.used += used);
                visit(tally);
            }
        }
        Ok(())
    }

    fn reserve(&mut self, store: &dyn Store, call: &str, claim: &Claim) -> Result<()> {
        let now = self.at.as_microsecond();
        for (budget, values) in &claim.marks {
            let marks = self.marks.edit_or_default(store, budget)?;
            marks.extend(values.iter().map(|value| (value.clone(), now)));
        }
        for (rate, free_at) in &claim.rates {
            self.rates.insert(rate, *free_at);
        }
        let Some(open) = self.root.open_calls.get_mut(call) else { return Ok(()) };
        open.reserved += &claim.amounts;
        let Subject { agent, run, tool, .. } = open.subject.clone();
        self.each_tally(store, [&agent, &run, &tool], None, |tally| {
            tally.reserved += &claim.amounts
        })
    }

    fn end(&mut self, store: &dyn Store, ended: &Ended) -> Result<()> {
        let Subject { call, run, agent, tool } = &ended.subject;
        let at = self.at;
        let open = self.root.open_calls.remove(call);
        let reserved = open.as_ref().map_or_default(|open| open.reserved);
        // A model can make up any number of names; they must not each become a series.
        let counted = if ended.no_such_tool { "" } else { &**tool };
        self.each_tally(store, [agent, run, counted], Some(&ended.used), |tally| {
            tally.reserved -= &reserved;
        })?;
        if let Some(id) = open.and_then(|open| open.approval)
            && let Some(approval) = self.approvals.edit(store, &id)?
            && matches!(approval.state, ApprovalState::Running { .. })
        {
            approval.state = ApprovalState::Done { ended: Box::new(ended.clone()) };
        }

        let run = self.runs.edit_or_default(store, run)?;
        run.effect_requests += ended.sent.len() as u64;
        if ended.ran && !run.called.contains(&**tool) {
            Arc::make_mut(&mut run.called).insert(tool.to_string());
        }
        if ended.in_doubt {
            run.ended_in_doubt.insert(tool.to_string());
        }
        if ended.ran {
            note_reads(run, ended.private, &ended.untrusted);
        }

        let agent = self.agent(store, agent)?;
        let first_use = FirstUse { at, after_calls: agent.calls_run };
        agent.calls_run += u64::from(ended.ran);
        if ended.ran && !agent.tools.contains_key(&**tool) {
            agent.tools.insert(tool.to_string(), first_use);
        }
        for host in ended.hosts.iter().take(HOSTS_KEPT.saturating_sub(agent.hosts.len())) {
            agent.hosts.entry(host.clone()).or_insert(first_use);
        }
        let key = || Subject::key(tool, &ended.args);
        if ended.sent.iter().any(|sent| sent.fate == Fate::Unknown) {
            agent.unknown.entry(key()).or_insert_with(|| call.clone());
        } else if ended.code.is_none()
            && ended.sent.iter().any(|sent| sent.fate.is_accepted())
            && (ended.approval.is_some() || is_own_agent(&ended.subject.agent))
        {
            // A repeat that failed leaves the first try's outcome as unknown as it was.
            agent.unknown.remove(&key());
        }
        if ended.code.is_some_and(|code| {
            !matches!(code, Code::PendingApproval | Code::Suggested | Code::Stopped)
        }) {
            if agent.failures.len() == FAILURES_KEPT {
                agent.failures.remove(0);
            }
            agent.failures.push((key(), at));
        }
        Ok(())
    }

    fn close_approval(&mut self, store: &dyn Store, id: &str, state: ApprovalState) -> Result<()> {
        self.root.open_approvals.remove(id);
        if let Some(approval) = self.approvals.edit(store, id)? {
            if matches!(state, ApprovalState::Denied { .. }) {
                approval.decided_at = Some(self.at);
            }
            approval.state = state;
        }
        Ok(())
    }

    fn stop_awaiting(&mut self, store: &dyn Store, id: &str) -> Result<()> {
        if let Some(approval) = self.approvals.peek(store, id)?
            && let Some(run) = self.runs.edit(store, &approval.held.subject.run)?
            && run.awaited.get(&approval.held.key).is_some_and(|awaited| awaited == id)
        {
            run.awaited.remove(&approval.held.key);
        }
        Ok(())
    }
}

fn note_reads(run: &mut Run, private: bool, untrusted: &[String]) {
    run.private |= private;
    for source in untrusted {
        if run.untrusted.len() < SOURCES_KEPT && !run.untrusted.contains(source) {
            run.untrusted.push(source.clone());
        }
    }
}

pub(crate) fn charge_key(agent: &str, key: &str) -> String {
    format!("charge/{agent}/{key}")
}

pub(crate) fn compensation_key(call: &str) -> String {
    format!("compensation/{call}")
}
