//! Jobs that change nothing.

use std::collections::BTreeMap;

use belay_supervisor::files::Diff;
use belay_supervisor::ledger::Filter;
use belay_supervisor::watch::{Kinds, Logged, Status};
use belay_supervisor::{Found, RunSummary, Undoing, Work};
use http::Method;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Desk, Job};
use crate::problem::without_path;
use crate::{Cause, Need, Result};

/// An answer is built in memory, so a server gives at most this many records or runs at once.
pub const MOST_SERVED: usize = 100_000;

fn limit(desk: &Desk, asked: Option<usize>, default: usize) -> Result<usize> {
    match asked.unwrap_or(default) {
        limit if limit > MOST_SERVED && desk.person.is_some() => Err(Cause::BadUsage.with_hint(
            format!("a server gives at most {MOST_SERVED} at once"),
            "lower the limit, and go back in steps with `until`",
        )),
        limit => Ok(limit),
    }
}

/// Show stops, agents, tiers, running calls and budgets
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct GetStatus {}

impl Job for GetStatus {
    const ROUTE: (Method, &'static str, Need) = (Method::GET, "/api/status", Need::View);
    type Output = Status;

    fn run(self, desk: &Desk) -> Result<Status> {
        let mut status = desk.state.status()?;
        if let Some(state) = status.state.take_if(|_| desk.person.is_some()) {
            status.unreadable.iter_mut().for_each(|why| *why = without_path(&state, why));
        }
        Ok(status)
    }
}

/// List the latest runs, newest first
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListRuns {
    pub agent: Option<String>,
    /// 20 by default.
    pub limit: Option<usize>,
}

impl Job for ListRuns {
    const ROUTE: (Method, &'static str, Need) = (Method::GET, "/api/runs", Need::View);
    type Output = Vec<RunSummary>;

    fn run(self, desk: &Desk) -> Result<Vec<RunSummary>> {
        Ok(desk.state.runs(self.agent.as_deref(), limit(desk, self.limit, 20)?)?)
    }
}

/// Read the latest records of the audit trail, oldest first
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadLog {
    pub agent: Option<String>,
    pub run: Option<String>,
    /// A time in RFC 3339.
    #[schemars(with = "Option<String>")]
    pub since: Option<Timestamp>,
    #[schemars(with = "Option<String>")]
    pub until: Option<Timestamp>,
    /// `main` (the default), `all`, `effects`, or `news` for alerts, held calls, stops and demotions.
    #[serde(default)]
    #[schemars(with = "String")]
    pub kinds: Kinds,
    /// 100 by default.
    pub limit: Option<usize>,
    /// The `cursor` of an earlier answer, for only what came since.
    pub after: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Log {
    pub records: Vec<Logged>,
    /// Earlier records were left out by the limit.
    pub more: bool,
    pub cursor: String,
    /// Why some deployments' records are missing.
    pub unreadable: Vec<String>,
}

impl Job for ReadLog {
    const ROUTE: (Method, &'static str, Need) = (Method::GET, "/api/log", Need::View);
    type Output = Log;

    fn run(self, desk: &Desk) -> Result<Log> {
        let Self { agent, run, since, until, kinds, .. } = self;
        let limit = limit(desk, self.limit, 100)?;
        let filter = Filter { agent, run, since, until, ..Filter::default() };
        let mut cursor: BTreeMap<String, u64> =
            serde_urlencoded::from_str(self.after.as_deref().unwrap_or_default())
                .map_err(|_| Cause::BadUsage.because("`after` is not a cursor from this server"))?;
        let (names, mut records, mut unreadable) = (desk.state.names()?, Vec::new(), Vec::new());
        for name in &names {
            let after = cursor.entry(name.clone()).or_default();
            let filter = Filter { after: (*after).min(i64::MAX as u64 - 1), ..filter.clone() };
            match desk
                .kept_open(name)
                .and_then(|it| it.log(&filter, limit.saturating_add(1), kinds))
            {
                Ok((found, last)) => {
                    records.extend(found);
                    *after = last;
                }
                Err(error) if names.len() == 1 => return Err(error.into()),
                Err(error) => unreadable.push(format!("{name}: {error}")),
            }
        }
        records.sort_by_key(|logged| logged.entry.record.at);
        let more = records.drain(..records.len().saturating_sub(limit)).count() > 0;
        let cursor = serde_urlencoded::to_string(cursor).unwrap_or_default();
        Ok(Log { records, more, cursor, unreadable })
    }
}

/// Show one call, run, approval or rollback in full
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Show {
    pub id: String,
}

impl Job for Show {
    const ROUTE: (Method, &'static str, Need) = (Method::GET, "/api/show", Need::View);
    type Output = Found;

    fn run(self, desk: &Desk) -> Result<Found> {
        Ok(desk.state.show(&self.id)?.1)
    }
}

/// Show what a run, a call or a rollback did to files
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GetDiff {
    pub id: String,
    /// Only these files or folders, relative to their mount.
    #[serde(default)]
    pub paths: Vec<std::path::PathBuf>,
}

impl Job for GetDiff {
    const ROUTE: (Method, &'static str, Need) = (Method::POST, "/api/diff", Need::View);
    type Output = Diff;

    fn run(self, desk: &Desk) -> Result<Diff> {
        let work = match desk.state.show(&self.id)?.1 {
            Found::Run(_) => Work::Runs(vec![self.id]),
            _ => Work::Call(self.id),
        };
        Ok(desk.state.diff(&Undoing { paths: self.paths, ..Undoing::of(work) })?)
    }
}
