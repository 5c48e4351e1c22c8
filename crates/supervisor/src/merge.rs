//! Review at the merge: showing, merging and discarding a run's unmerged work.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use belay_files::{
    CommitError, Diff, Grant, Journal, Merge, Mounts, Obstacle, Origin, RunName, Unmerged,
};
use belay_ledger::Event;
use belay_policy::{Config, Mount, Policy, Profile};
use serde::{Deserialize, Serialize};

use crate::plugins::mount_spec;
use crate::rollback::lock;
use crate::stop::Target;
use crate::text::counted;
use crate::{Deployment, Error, Result, RunSummary, State, Work};

/// A run's unmerged work, as a person reviews it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MergeReview {
    #[serde(flatten)]
    pub work: Unmerged,
    /// What the merge would do or, if there are obstacles, what the run did.
    #[serde(flatten)]
    pub diff: Diff,
    pub obstacles: Vec<Obstacle>,
    /// Names all that the merge would do. Absent if there are obstacles.
    pub digest: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Merged {
    /// Rolling this back takes the merge back. Absent if the work came to nothing.
    pub id: Option<String>,
    pub run: String,
    /// The files, folders and links in the diff.
    pub paths: u64,
}

/// A run, and where its work is kept.
struct Keeping {
    deployment: Deployment,
    journal: Arc<Journal>,
    name: RunName,
}

/// A fleet's nodes do not share a journal, so a run's next call might not find its work.
pub(crate) fn refuse_in_a_fleet(config: &Config) -> Result<()> {
    let mut mounts = config.plugins.values().flat_map(|plugin| &plugin.profile.mounts);
    mounts.find(|mount| mount.reviewed).map_or(Ok(()), |mount| {
        let problem = "a fleet cannot review at the merge, since the work would stay on one node";
        Err(mount
            .place
            .error(problem, "remove `review`, or run this deployment on one machine")
            .into())
    })
}

/// A profile's mounts, each with the folder that it leads to.
type Resolved<'a> = Vec<(PathBuf, &'a Mount)>;

fn resolved(profile: &Profile) -> Resolved<'_> {
    let real = |mount: &Mount| mount.host.canonicalize().unwrap_or_else(|_| mount.host.clone());
    profile.mounts.iter().map(|mount| (real(mount), mount)).collect()
}

/// The mount through which a profile changes files in a reviewed folder at once, if there is one.
fn way_round<'a>(reviewed: &Path, mounts: &Resolved<'a>) -> Option<&'a Mount> {
    let is_open = |folder: &Path| {
        let shared = if folder.starts_with(reviewed) { folder } else { reviewed };
        // A profile's own reviewed mounts hold through its others, and so does an inner read mount.
        let guards = |(other, mount): &(PathBuf, &Mount)| {
            let is_inner = other != folder && other.starts_with(folder);
            shared.starts_with(other) && (mount.reviewed || (!mount.writable && is_inner))
        };
        shared.starts_with(folder) && !mounts.iter().any(guards)
    };
    mounts.iter().find(|(folder, mount)| mount.writable && is_open(folder)).map(|it| it.1)
}

/// An agent whose changes to a folder are reviewed must have no tool that makes them unreviewed.
pub(crate) fn refuse_ways_round(policy: &Policy) -> Result<()> {
    let config = policy.config();
    if !config.plugins.values().flat_map(|it| &it.profile.mounts).any(|mount| mount.reviewed) {
        return Ok(());
    }
    for agent in config.agents.keys() {
        let writers =
            policy.tools().filter(|tool| !tool.read_only() && policy.lists(agent, &tool.name));
        let profiles: BTreeMap<_, _> = writers.map(|tool| (&tool.plugin, &tool.profile)).collect();
        let plugins: Vec<_> = profiles.into_iter().map(|(name, it)| (name, resolved(it))).collect();
        let all = plugins.iter().flat_map(|(_, mounts)| mounts);
        for (folder, reviewed) in all.filter(|(_, mount)| mount.reviewed) {
            let found = plugins.iter().find_map(|(name, it)| Some((name, way_round(folder, it)?)));
            if let Some((plugin, plain)) = found {
                let problem = format!(
                    "through this mount of the plugin {plugin}, the agent {agent} can change files without the review that {} asks for",
                    reviewed.place
                );
                let fix = "add `review = \"merge\"` here too, or make this a read mount";
                return Err(plain.place.error(problem, fix).into());
            }
        }
    }
    Ok(())
}

impl Keeping {
    fn work(&self) -> Result<Option<Unmerged>> {
        let RunName { deployment, run } = &self.name;
        let mut all = self.journal.unmerged().map_err(Error::journal)?.into_iter();
        Ok(all.find(|work| work.deployment == **deployment && work.run == **run))
    }

    fn no_work(&self) -> Error {
        let problem = format!("the run {} has no unmerged work", self.name.run);
        Error::invalid(problem, "`belay status` lists the runs that have some")
    }
}

impl State {
    /// The runs that have unmerged work, oldest first.
    pub fn unmerged(&self) -> Result<Vec<Unmerged>> {
        let mut all = self.journal()?.unmerged().map_err(Error::journal)?;
        all.retain(|work| self.narrowed_to().is_none_or(|only| only == work.deployment));
        Ok(all)
    }

    /// Says of each run how many of its calls wait to be merged.
    pub(crate) fn count_unmerged(&self, runs: &mut [RunSummary]) -> Result<()> {
        for work in self.unmerged()? {
            let is_its =
                |run: &&mut RunSummary| *run.id == work.run && run.deployment == work.deployment;
            runs.iter_mut().filter(is_its).for_each(|run| run.unmerged_calls = work.calls);
        }
        Ok(())
    }

    /// The unmerged work that a rollback passes over, since it has changed no file.
    pub(crate) fn unmerged_in(
        &self,
        deployment: &Deployment,
        whose: &Work,
    ) -> Result<Vec<Unmerged>> {
        let runs = match whose {
            Work::Runs(runs) => runs.clone(),
            Work::Agent(_) => Vec::new(),
            Work::Call(call) => {
                let records = deployment.ledger.read(|book| book.call(call))?;
                let runs = records.iter().filter_map(|entry| match &entry.record.event {
                    Event::Effect(it) if it.effect.is_unmerged() => {
                        Some(it.subject.run.to_string())
                    }
                    _ => None,
                });
                runs.collect()
            }
        };
        let mut all = self.unmerged()?;
        all.retain(|work| {
            let by_agent = matches!(whose, Work::Agent(agent) if *agent == work.agent);
            work.deployment == deployment.name && (by_agent || runs.contains(&work.run))
        });
        Ok(all)
    }

    fn keeping(&self, id: &str) -> Result<Keeping> {
        let deployment = self.show(id)?.0;
        let name = RunName { deployment: deployment.name.as_str().into(), run: id.into() };
        Ok(Keeping { deployment, journal: self.journal()?, name })
    }

    /// Checks the work against the config as it is now, or against its own profile if it had no config.
    fn plan_merge(&self, keeping: &Keeping) -> Result<Option<Merge>> {
        let Keeping { deployment, journal, name } = keeping;
        let config = deployment.config_path()?.map(|path| Config::load(&path)).transpose()?;
        let own = config.as_ref().map_or_default(Config::masked);
        let (masked, _) = self.masked(own, Some(&deployment.name), SystemTime::now());
        let mounts = |grant: &Grant| {
            let specs = match &config {
                Some(config) => config
                    .plugins
                    .get(&grant.plugin)?
                    .profile
                    .mounts
                    .iter()
                    .map(mount_spec)
                    .collect(),
                None => grant.specs.clone(),
            };
            Mounts::open(&specs, &masked).ok().map(Arc::new)
        };
        journal.plan_merge(name, &mounts).map_err(Error::journal)
    }

    /// What merging a run would do. `None` if `run` names something with no unmerged work.
    pub fn review_merge(&self, run: &str) -> Result<Option<MergeReview>> {
        let keeping = self.keeping(run)?;
        let Some(work) = keeping.work()? else { return Ok(None) };
        Ok(self.plan_merge(&keeping)?.map(|Merge { diff, obstacles, digest, .. }| MergeReview {
            work,
            diff,
            obstacles,
            digest: digest.map(hex::encode),
        }))
    }

    /// Makes a run's work one commit, if that would do exactly what the review with this digest showed.
    pub fn merge(
        &self,
        run: &str,
        digest: &str,
        by: &str,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Merged> {
        let refuse = |why: String| Error::Refused(format!("{why}, so nothing was merged"));
        let keeping = self.keeping(run)?;
        let Keeping { deployment: Deployment { name: deployment, ledger }, journal, .. } = &keeping;
        let mut lock = lock(journal)?;
        let agent = keeping.work()?.ok_or_else(|| keeping.no_work())?.agent;
        let merge = self.plan_merge(&keeping)?.ok_or_else(|| keeping.no_work())?;
        if let Some(Obstacle { path, reason, .. }) = merge.obstacles.first() {
            let paths = counted(merge.obstacles.len(), "path");
            return Err(refuse(format!(
                "{paths} cannot be changed, the first being {path}: {reason}"
            )));
        }
        if merge.digest.map(hex::encode).as_deref() != Some(digest) {
            return Err(refuse(format!("the work of {run} is not as it was reviewed")));
        }
        if self.flags.stops(&Target { deployment, agent: &agent, run: Some(run), tool: None }) {
            return Err(refuse(format!("a stop is in force on {run} until a person resumes it")));
        }
        let (run, paths) = (run.to_owned(), merge.diff.files.len() as u64);
        let (call, at) = ledger.write(|book| {
            let call = book.next_id('m');
            book.append(Event::Merge {
                call: call.clone(),
                run: run.as_str().into(),
                agent: agent.as_str().into(),
                digest: digest.to_owned(),
                paths,
                by: by.to_owned(),
            })?;
            Ok((call, book.now().as_microsecond()))
        })?;
        ledger.sync()?;
        let origin = Origin { deployment: deployment.clone(), agent, run, call, at };
        let commit = lock.merge(&merge, &origin, progress).map_err(|error| match error {
            CommitError::Conflict { path } => refuse(format!("{path} changed during the merge")),
            error => Error::journal(error),
        })?;
        Ok(Merged { id: commit.map(|_| origin.call), run: origin.run, paths })
    }

    /// Drops a run's unmerged work for good. With `calls`, only if no more than those have added to it.
    pub fn discard(&self, run: &str, calls: Option<u64>, by: &str) -> Result<Unmerged> {
        let keeping = self.keeping(run)?;
        let mut lock = lock(&keeping.journal)?;
        let work = keeping.work()?.ok_or_else(|| keeping.no_work())?;
        if calls.is_some_and(|shown| shown != work.calls) {
            let problem =
                format!("{run} has done more since it was shown, so nothing was discarded");
            return Err(Error::Refused(problem));
        }
        let (agent, calls, by) = (work.agent.as_str().into(), work.calls, by.to_owned());
        let ledger = &keeping.deployment.ledger;
        ledger.write(|book| book.append(Event::Discard { run: run.into(), agent, calls, by }))?;
        ledger.sync()?;
        lock.discard(&keeping.name).map_err(Error::journal)?;
        Ok(work)
    }
}
