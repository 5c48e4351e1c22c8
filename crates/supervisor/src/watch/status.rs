//! Where the agents and budgets stand now.

use std::path::PathBuf;

use belay_files::Unmerged;
use belay_ledger::{
    Amounts, Book, Cap, LedgerError, Limit, Quantity, Subject, Window, is_own_agent,
    money_from_units,
};
use belay_policy::Tier;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::register::Settings;
use crate::tiers::Acting;
use crate::trust::Footing;
use crate::{Deployment, Loaded, Result, State, Stop};

/// The state folder at a glance.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Status {
    /// Where it is. A server does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<PathBuf>,
    pub stops: Vec<Stop>,
    pub deployments: Vec<DeploymentStatus>,
    #[serde(default)]
    pub unmerged: Vec<Unmerged>,
    /// The deployments whose ledgers cannot be read, and why.
    pub unreadable: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DeploymentStatus {
    pub name: String,
    pub config: Option<PathBuf>,
    pub currency: String,
    pub agents: Vec<AgentStatus>,
    pub budgets: Vec<BudgetStatus>,
    /// The labels of the budgets that add nothing up: rates, hours and run lengths.
    #[serde(default)]
    pub unmetered: Vec<String>,
    pub running: Vec<Subject>,
    pub approvals: usize,
    pub records: u64,
    /// When the last drill ran, and whether it passed.
    pub drill: Option<(Timestamp, bool)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AgentStatus {
    pub name: String,
    #[serde(flatten)]
    pub acting: Acting,
    /// Why an alert holds its effects.
    pub hold: Option<String>,
    pub last_day: Amounts,
}

/// Where a budget stands. Amounts are decimals in its `unit`; those of calls in flight count as used.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BudgetStatus {
    pub label: String,
    /// `None` for all.
    pub agents: Option<Vec<String>>,
    /// For a budget of each run, the latest run that it applies to.
    pub run: Option<String>,
    pub unit: Unit,
    pub used: rust_decimal::Decimal,
    pub left: rust_decimal::Decimal,
    pub limit: rust_decimal::Decimal,
    pub is_default: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Money,
    Seconds,
    Bytes,
    Count,
}

fn budget_status(book: &mut Book<'_>, cap: &Cap) -> Result<BudgetStatus, LedgerError> {
    let applies = |agent: &str| {
        !is_own_agent(agent)
            && cap.agents.as_ref().is_none_or(|all| all.iter().any(|it| it == agent))
    };
    let runs = if cap.window == Window::Run { book.runs(100, None)? } else { Vec::new() };
    let run =
        runs.iter().find(|run| applies(&run.opened.agent)).map(|run| run.opened.run.to_string());
    let meter = book.meter(cap, run.as_deref().unwrap_or(""))?;
    let (unit, per_unit) = match cap.limit {
        Limit::Amount(Quantity::Spend, _) => (Unit::Money, 1),
        Limit::Amount(Quantity::Time, _) => (Unit::Seconds, 1_000_000),
        Limit::Amount(
            Quantity::BytesRead
            | Quantity::BytesWritten
            | Quantity::BytesSent
            | Quantity::BytesReceived,
            _,
        ) => (Unit::Bytes, 1_000_000_000_000),
        _ => (Unit::Count, 1_000_000_000_000),
    };
    let decimal = |count: u128| money_from_units(count.saturating_mul(per_unit));
    Ok(BudgetStatus {
        label: cap.label.clone(),
        agents: cap.agents.clone(),
        run,
        unit,
        used: decimal(meter.used.saturating_add(meter.reserved)),
        left: decimal(meter.left()),
        limit: decimal(meter.limit),
        is_default: cap.label.ends_with("(default)"),
    })
}

impl Deployment {
    /// By the config that a belay process loaded last.
    pub fn status(&self) -> Result<DeploymentStatus> {
        self.status_under(None)
    }

    fn status_under(&self, on_disk: Option<&Loaded>) -> Result<DeploymentStatus> {
        let config = self.config_path()?;
        Ok(self.ledger.read(|book| {
            let settings = Settings::read(book)?;
            let mut agents = Vec::new();
            for name in settings.agents {
                let known = on_disk.map_or(&settings.footings, |it| &it.footings).get(&name);
                let acting = Acting::read(book, &name, known.unwrap_or(Footing::NONE))?;
                let last_day = book.used(Some(&name), Window::Day)?;
                agents.push(AgentStatus {
                    hold: book.agent(&name)?.hold.clone(),
                    name,
                    acting,
                    last_day,
                });
            }
            let metered =
                settings.caps.iter().filter(|cap| !matches!(cap.limit, Limit::Rate { .. }));
            Ok(DeploymentStatus {
                budgets: metered.map(|cap| budget_status(book, cap)).collect::<Result<_, _>>()?,
                approvals: book.open_approvals()?.len(),
                name: self.name.clone(),
                config,
                currency: settings.currency,
                unmetered: settings.unmetered,
                agents,
                running: book.root().open_calls.values().map(|call| call.subject.clone()).collect(),
                records: book.records(),
                drill: book.root().drill,
            })
        })?)
    }
}

impl State {
    pub fn status(&self) -> Result<Status> {
        let (mut deployments, mut unreadable) = (Vec::new(), Vec::new());
        for name in self.names()? {
            let status = self.deployment(&name).and_then(|deployment| {
                // Otherwise the calls of a dead process would be shown as running. It can wait if the ledger is locked.
                let has_dead = |book: &mut Book<'_>| {
                    let mut is_dead = self.death_test(book)?;
                    Ok(book.root().open_calls.values().any(|call| is_dead(&call.process)))
                };
                if deployment.ledger.read(has_dead)? {
                    let _ = deployment.ledger.write_unless(|_| true, |book| self.settle_dead(book));
                }
                let status = deployment.status()?;
                // A plugin may have changed since any process looked, and that takes a tier away.
                let has_earned = status.agents.iter().any(|agent| agent.acting.tier > Tier::T1);
                let config = status.config.as_ref().filter(|_| has_earned);
                let on_disk = config.and_then(|config| Loaded::read(self, config).ok());
                on_disk.map_or(Ok(status), |loaded| deployment.status_under(Some(&loaded)))
            });
            match status {
                Ok(status) => deployments.push(status),
                Err(error) => unreadable.push(format!("{name}: {error}")),
            }
        }
        let unmerged = self.unmerged().map_err(|error| unreadable.push(error.to_string()));
        let (state, unmerged) = (Some(self.root().to_owned()), unmerged.unwrap_or_default());
        Ok(Status { state, stops: self.stops(), deployments, unmerged, unreadable })
    }
}
