//! Whether each control that a tier needs is met, and what would meet it.

use std::collections::BTreeSet;
use std::time::Duration;

use belay_ledger::{Book, Event, LedgerError, Record, Schedule};
use belay_policy::{Alert, AlertAction, Config, Policy, Signal, Tier, Tool};
use humantime::format_duration;
use jiff::Timestamp;
use serde::Serialize;

use super::footing::{self, Coverage};
use super::guidance::{Guidance, Kind, needed_at};
use super::review::oldest_unreviewed;
use crate::supervisor::Core;
use crate::text::counted;
use crate::tiers::ungated;
use crate::{Loaded, Result, read_checkpoints};

/// What would meet a control.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Remedy {
    /// Lines to add to the config.
    Config(String),
    /// A command, without `belay`.
    Command(String),
}

#[derive(Debug, Clone, Serialize)]
pub struct Control {
    pub id: Kind,
    /// The lowest tier that needs it.
    pub tier: Tier,
    pub title: &'static str,
    pub met: bool,
    pub detail: String,
    /// The number of the record that shows it.
    pub record: Option<u64>,
    pub remedy: Option<Remedy>,
    pub guidance: Guidance,
}

#[derive(Clone)]
pub(super) struct Finding {
    met: bool,
    detail: String,
    record: u64,
    remedy: Option<Remedy>,
}

fn met(detail: impl Into<String>, record: u64) -> Finding {
    Finding { met: true, detail: detail.into(), record, remedy: None }
}

fn lacking(detail: impl Into<String>, remedy: impl Into<Option<Remedy>>) -> Finding {
    Finding { met: false, detail: detail.into(), record: 0, remedy: remedy.into() }
}

pub(super) fn when(at: Timestamp) -> String {
    at.strftime("%Y-%m-%d %H:%M UTC").to_string()
}

pub(super) fn is_older(book: &Book<'_>, at: Timestamp, than: Duration) -> bool {
    book.now().duration_since(at).unsigned_abs() > than
}

fn record_at(book: &Book<'_>, seq: u64) -> Result<Option<Record>, LedgerError> {
    Ok(book.entry(seq)?.map(|entry| entry.record))
}

/// Reads the whole trail, so it is done outside any transaction.
fn audit(core: &Core, config: &Config) -> Result<Finding> {
    let Some(folder) = &config.checkpoints else {
        let lines = "[audit]\ncheckpoints = \"checkpoints\"  # best on a disk that this account can only add to";
        return Ok(lacking(footing::NO_CHECKPOINTS, Remedy::Config(lines.to_owned())));
    };
    let copied = core.checkpoint(&mut 0);
    let real = |path: &std::path::Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    if real(folder).starts_with(real(core.state.root())) {
        return Ok(lacking("`checkpoints` under [audit] must lie outside the state folder", None));
    }
    let file = folder.join(format!("{}.jsonl", core.name));
    let parsed = copied.and_then(|()| read_checkpoints(&file)).map_err(|error| error.to_string());
    let verify = Remedy::Command(format!("audit verify --checkpoint {:?}", file.display()));
    Ok(match parsed.map(|checkpoints| core.ledger.verify(&checkpoints)) {
        Ok(verified) => match verified? {
            Ok(whole) => {
                let records = counted(whole.records, "record");
                met(format!("{records} verify against {}", file.display()), whole.vouched_to)
            }
            Err(broken) => lacking(format!("the trail is broken: {broken}"), verify),
        },
        Err(why) => lacking(why, verify),
    })
}

/// All that is needed, besides the ledger, to judge an agent's controls.
pub(super) struct Inquiry<'a> {
    loaded: &'a Loaded,
    policy: &'a Policy,
    config: &'a Config,
    agent: &'a str,
    tier: Tier,
    pub schedule: Schedule,
    /// Who promotes the agent, and so cannot be its independent reviewer.
    promoter: &'a str,
    audit: Option<Finding>,
}

impl<'a> Inquiry<'a> {
    pub fn new(
        core: &Core,
        loaded: &'a Loaded,
        agent: &'a str,
        tier: Tier,
        promoter: &'a str,
    ) -> Result<Self> {
        let (settings, policy) = (super::settings(loaded, agent)?, super::policy(loaded)?);
        let config = policy.config();
        let schedule = Schedule {
            drill: settings.drill_every,
            review: settings.review_every,
            gate: settings.gate_every,
        };
        let audit = (tier >= Tier::T3).then(|| audit(core, config)).transpose()?;
        Ok(Self { loaded, policy, config, agent, tier, schedule, promoter, audit })
    }

    pub fn controls(&self, book: &mut Book<'_>) -> Result<Vec<Control>, LedgerError> {
        let control = |(id, tier, title, guidance)| {
            let Finding { met, detail, record, remedy } = self.judge(book, id)?;
            let record = Some(record).filter(|seq| *seq > 0);
            Ok(Control { id, tier, title, met, detail, record, remedy, guidance })
        };
        needed_at(self.tier).map(control).collect()
    }

    fn judge(&self, book: &mut Book<'_>, kind: Kind) -> Result<Finding, LedgerError> {
        let configured = book.root().config_seq;
        Ok(match kind {
            Kind::UntrustedContent => met(self.trusted_sources(), configured),
            Kind::ToolList => {
                let tools = counted(self.tools().count(), "tool");
                met(
                    format!("it may call {tools}, with checked arguments, each in its sandbox"),
                    configured,
                )
            }
            Kind::Approvals => {
                let expiry = format_duration(self.config.approvals.expiry);
                met(
                    format!("an approval covers one diff or request, once, for {expiry}"),
                    configured,
                )
            }
            Kind::Fatigue => {
                met("volume, time to decide and share approved come from the trail", 0)
            }
            Kind::Budgets => self.budgets(configured),
            Kind::Alerts => self.alerts(configured),
            Kind::Drill => self.drill(book)?,
            Kind::Gate => self.gate(book)?,
            Kind::Audit => {
                self.audit.clone().unwrap_or_else(|| lacking("it was not checked", None))
            }
            Kind::Review => self.review(book)?,
            Kind::ThreatModel => self.threat_model(book)?,
            Kind::RegularGate => self.regular_gate(book)?,
            Kind::Demotion => self.demotion(configured),
        })
    }

    fn tools(&self) -> impl Iterator<Item = &Tool> {
        self.policy.tools().filter(|tool| self.policy.lists(self.agent, &tool.name))
    }

    fn command(&self, verb: &str) -> Remedy {
        Remedy::Command(format!("{verb} {}", self.agent))
    }

    /// The lines that set one of the agent's periods, with the other if that is missing too.
    fn periods(&self) -> Remedy {
        let missing = [("review_every", self.schedule.review), ("gate_every", self.schedule.gate)];
        let lines =
            missing.iter().filter(|it| it.1.is_none()).map(|(key, _)| format!("\n{key} = \"7d\""));
        let heading = format!("[trust.{:?}]  # once only: if it is there, add to it", self.agent);
        Remedy::Config(heading + &lines.collect::<String>())
    }

    fn trusted_sources(&self) -> String {
        let mut trusted = BTreeSet::new();
        for profile in self.tools().map(|tool| &tool.profile) {
            trusted
                .extend(profile.mounts.iter().filter(|it| it.trusted).map(|it| it.guest.clone()));
            trusted
                .extend(profile.http.iter().filter(|it| it.trusted).map(|it| it.url.to_string()));
        }
        match Vec::from_iter(trusted).join(", ") {
            none if none.is_empty() => "everything that it reads taints its run".to_owned(),
            trusted => format!("what it reads taints its run, except from {trusted}"),
        }
    }

    fn budgets(&self, configured: u64) -> Finding {
        let coverage = Coverage::of(self.policy, self.agent);
        let Some(lack) = coverage.lack() else {
            return met(Vec::from_iter(coverage.labels).join("; "), configured);
        };
        let lines: String =
            coverage.missing.iter().map(|(key, example)| format!("\n{key} = {example}")).collect();
        let lines = format!("[[budgets]]\nagent = {:?}\nper = \"day\"{lines}", self.agent);
        lacking(lack, Remedy::Config(lines))
    }

    fn alert_lines(&self, signal: Signal, action: AlertAction) -> String {
        format!(
            "[[alerts]]\nagent = {:?}\nsignal = \"{signal}\"\naction = \"{action}\"",
            self.agent
        )
    }

    fn alerts(&self, configured: u64) -> Finding {
        let (config, agent) = (self.config, self.agent);
        if let Some(lack) = footing::lack_of_alerts(config, agent) {
            let muted = footing::muted_signals(config, agent).into_iter();
            let lines: Vec<_> = muted.map(|it| self.alert_lines(it, AlertAction::Notify)).collect();
            return lacking(lack, Remedy::Config(lines.join("\n\n")));
        }
        let on: BTreeSet<_> = footing::live_alerts(config, agent).map(|it| it.signal).collect();
        let hooks = counted(config.webhooks.len(), "webhook");
        met(format!("{} are watched, with {hooks}", counted(on.len(), "signal")), configured)
    }

    fn demotion(&self, configured: u64) -> Finding {
        let criteria = footing::demoting_alerts(self.config, self.agent);
        let words =
            |it: &Alert| format!("{} above {} in {}", it.signal, it.above, format_duration(it.per));
        match criteria.map(words).collect::<Vec<_>>().join("; ") {
            none if none.is_empty() => {
                let lines = self.alert_lines(Signal::OutsideSandbox, AlertAction::Demote);
                lacking(footing::NO_DEMOTION, Remedy::Config(lines))
            }
            criteria => met(
                format!("{criteria}; a failed drill; an overdue drill, review or gate"),
                configured,
            ),
        }
    }

    fn drill(&self, book: &Book<'_>) -> Result<Finding, LedgerError> {
        let (seq, again) = (book.root().drill_seq, Remedy::Command("drill".to_owned()));
        let Some(Record { at, event: Event::Drill { passed, summary, .. } }) =
            record_at(book, seq)?
        else {
            return Ok(lacking("there has been no drill", again));
        };
        let finding = if !passed {
            lacking(format!("the drill of {} failed: {summary}", when(at)), again)
        } else if is_older(book, at, self.schedule.drill.saturating_mul(2)) {
            lacking(format!("the last drill was on {}, and the next is overdue", when(at)), again)
        } else {
            met(
                format!(
                    "{}: {summary}; the next is due {}",
                    when(at),
                    when(self.schedule.drill_due(at))
                ),
                seq,
            )
        };
        Ok(Finding { record: seq, ..finding })
    }

    fn gate(&self, book: &mut Book<'_>) -> Result<Finding, LedgerError> {
        let why = ungated(book, self.agent, self.loaded.fingerprint(self.agent))?;
        let trust = &book.agent(self.agent)?.trust;
        let seq =
            trust.passed.as_ref().filter(|_| why.is_none()).map_or(trust.last_gate, |it| it.seq);
        Ok(match (why, record_at(book, seq)?) {
            (None, Some(Record { at, event: Event::Gate(gate) })) => {
                let accepted =
                    gate.reason.map(|reason| format!("; accepted by {}: {reason}", gate.by));
                met(format!("{}: {}{}", when(at), gate.summary, accepted.unwrap_or_default()), seq)
            }
            _ => Finding {
                record: seq,
                ..lacking(why.unwrap_or("its record is missing"), self.command("gate"))
            },
        })
    }

    fn regular_gate(&self, book: &mut Book<'_>) -> Result<Finding, LedgerError> {
        let Some(every) = self.schedule.gate else {
            return Ok(lacking("no `gate_every` is set", self.periods()));
        };
        let seq = book.agent(self.agent)?.trust.passed.as_ref().map_or(0, |passed| passed.seq);
        let period = format_duration(every);
        Ok(match record_at(book, seq)?.filter(|last| !is_older(book, last.at, every)) {
            Some(last) => met(format!("every {period}; the last passed on {}", when(last.at)), seq),
            None => {
                lacking(format!("no gate has passed in the last {period}"), self.command("gate"))
            }
        })
    }

    fn review(&self, book: &mut Book<'_>) -> Result<Finding, LedgerError> {
        let Some(every) = self.schedule.review else {
            return Ok(lacking("no `review_every` is set", self.periods()));
        };
        let trust = book.agent(self.agent)?.trust.clone();
        let oldest = oldest_unreviewed(book, self.agent, trust.reviewed_through)?;
        if let Some(at) = oldest.filter(|at| is_older(book, *at, every)) {
            let detail = format!("an effect of {} has still not been reviewed", when(at));
            return Ok(lacking(detail, self.command("review")));
        }
        let period = format_duration(every);
        Ok(match record_at(book, trust.last_sign_off)? {
            Some(Record { at, event: Event::SignOff(last) }) => met(
                format!("every {period}; {} signed off on {}", last.by, when(at)),
                trust.last_sign_off,
            ),
            _ => met(
                format!("every {period}; there has been no sign-off yet"),
                book.root().config_seq,
            ),
        })
    }

    fn threat_model(&self, book: &mut Book<'_>) -> Result<Finding, LedgerError> {
        let seq = book.agent(self.agent)?.trust.threat_review;
        let record = format!("review {} --threat-model FILE --reviewer NAME", self.agent);
        let Some(Record { at, event: Event::ThreatReview(review) }) = record_at(book, seq)? else {
            return Ok(lacking("no review of it is recorded", Remedy::Command(record)));
        };
        let reviewer = &review.reviewer;
        // A name reads "ann as root" under sudo, and either part is the same person.
        let mut promoter = self.promoter.split(" as ").chain([self.promoter]);
        Ok(if promoter.any(|name| name.to_lowercase() == reviewer.to_lowercase()) {
            lacking(
                format!("{reviewer} reviewed it, and also promotes the agent"),
                Remedy::Command(record),
            )
        } else {
            let (document, sha256, by) = (&review.document, &review.sha256, &review.by);
            met(
                format!(
                    "{reviewer} reviewed {document} (sha256 {sha256}), says {by} on {}",
                    when(at)
                ),
                seq,
            )
        })
    }
}
