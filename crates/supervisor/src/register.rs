//! Telling the state folder about a config, so that commands which have none can still work.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use belay_ledger::{Book, Cap, Event, Ledger, LedgerError};
use belay_policy::{Config, Limit};
use serde::{Deserialize, Serialize};

use crate::call::BASIS_CHANGED;
use crate::stamp::Stamp;
use crate::trust::Footing;
use crate::webhooks::{are_enlisted, enlist};
use crate::{Error, Loaded, Result, State};

const SETTINGS: &str = "settings";
const MASKED: &str = "masked.json";

/// What watching and collecting need of the last config that was loaded.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Settings {
    pub currency: String,
    pub retention: Option<Duration>,
    pub caps: Vec<Cap>,
    /// The labels of the budgets that add nothing up.
    pub unmetered: Vec<String>,
    pub agents: Vec<String>,
    pub footings: BTreeMap<String, Footing>,
    pub tools: Vec<String>,
    pub webhooks: usize,
}

impl Settings {
    pub fn read(book: &Book<'_>) -> Result<Self, LedgerError> {
        Ok(book.note(SETTINGS)?.unwrap_or_default())
    }
}

/// How the other deployments' lists of their own files stood when they were read.
pub(crate) struct Others {
    /// Whoever writes a list touches this afterwards, so a call needs one `stat` for them all.
    pub folder: Stamp,
    /// These also show a list whose writer died before it touched the folder.
    pub lists: Vec<Stamp>,
}

/// A deployment's own files, with its config first.
fn read_masked(list: &Path) -> Option<Vec<PathBuf>> {
    serde_json::from_slice(&std::fs::read(list).ok()?).ok()
}

impl crate::Deployment {
    /// The config file that this deployment has on this machine.
    pub fn config_path(&self) -> Result<Option<PathBuf>> {
        match config_listed_in(self.ledger.folder()) {
            Some(path) => Ok(Some(path)),
            None => Ok(self.ledger.read(|book| Ok(book.root().config.clone()))?),
        }
    }
}

/// The config file among the files that a deployment's folder lists.
fn config_listed_in(folder: &Path) -> Option<PathBuf> {
    read_masked(&folder.join(MASKED))?.into_iter().next()
}

impl State {
    pub(crate) fn listed_config(&self, deployment: &str) -> Option<PathBuf> {
        config_listed_in(&self.folder_of(deployment))
    }

    /// What no tool may reach: `own`, belay itself, its state, and the config, profiles and plugins
    /// of every other deployment, which can lie inside this one's mounts. Also gives the stamps that
    /// tell when those have changed.
    pub(crate) fn masked(
        &self,
        mut own: Vec<PathBuf>,
        deployment: Option<&str>,
        read_from: SystemTime,
    ) -> (Vec<PathBuf>, Others) {
        own.push(self.root().to_owned());
        own.extend(std::env::current_exe());
        // It shows belay's own environment and memory, and so the credentials.
        own.push("/proc".into());
        let folder = self.deployments_folder();
        let others = std::fs::read_dir(&folder).into_iter().flatten().flatten();
        let others = others.filter(|other| deployment.is_none_or(|own| other.file_name() != own));
        let lists: Vec<PathBuf> = others.map(|other| other.path().join(MASKED)).collect();
        own.extend(lists.iter().filter_map(|list| read_masked(list)).flatten());
        let lists = lists.into_iter().map(|list| Stamp::new(list, read_from)).collect();
        (own, Others { folder: Stamp::new(folder, read_from), lists })
    }

    /// The deployment that a config file is bound to, found without reading the file.
    pub fn deployment_bound_to(&self, config: &Path) -> Option<String> {
        let config = std::path::absolute(config).ok()?;
        let config = config.parent()?.canonicalize().ok()?.join(config.file_name()?);
        let lists_first = |name: &String| {
            let list = self.folder_of(name).join(MASKED);
            let changed = list.metadata().and_then(|list| list.modified()).ok();
            changed.filter(|_| self.listed_config(name).as_ref() == Some(&config))
        };
        // A file whose `name` was edited has been bound more than once.
        let bound =
            self.names().ok()?.into_iter().filter_map(|name| Some((lists_first(&name)?, name)));
        bound.max().map(|(_, name)| name)
    }

    /// Binds a deployment's name to its config file, and records the config if it has changed.
    /// With `rebind`, the name is taken over from another file.
    pub(crate) fn register(&self, ledger: &Ledger, loaded: &Loaded, rebind: bool) -> Result<()> {
        let Some(config) = loaded.config() else { return Ok(()) };
        let digest = loaded.digest();
        // In a fleet the database says which deployment this is, and each node has its own file.
        let is_fleet = ledger.fleet().is_some();
        let is_known = |book: &Book<'_>| {
            book.root().config_digest == digest
                && (is_fleet || book.root().config.as_ref() == Some(&config.path))
        };
        if is_fleet {
            crate::merge::refuse_in_a_fleet(config)?;
            self.list_masked(config)?;
        }
        if ledger.read(|book| Ok(is_known(book) && are_enlisted(book, config)?))? {
            return Ok(());
        }
        ledger.write(|book| {
            if let Some(bound) = book
                .root()
                .config
                .as_ref()
                .filter(|bound| !rebind && !is_fleet && **bound != config.path)
            {
                return Ok(Err(taken(config, bound)));
            }
            enlist(book, config)?;
            if !is_known(book) {
                self.record_config(book, config, loaded)?;
            }
            Ok(Ok(()))
        })?
    }

    fn list_masked(&self, config: &Config) -> Result<(), LedgerError> {
        let (folder, mut masked) = (self.folder_of(&config.name), config.masked());
        masked.sort_by_key(|path| *path != config.path);
        if read_masked(&folder.join(MASKED)).as_ref() != Some(&masked) {
            let draft = tempfile::NamedTempFile::new_in(&folder)?;
            serde_json::to_writer(&draft, &masked)?;
            draft.persist(folder.join(MASKED)).map_err(|error| error.error)?;
            std::fs::File::open(self.deployments_folder())?.set_modified(SystemTime::now())?;
        }
        Ok(())
    }

    fn record_config(
        &self,
        book: &mut Book<'_>,
        config: &Config,
        loaded: &Loaded,
    ) -> Result<(), LedgerError> {
        self.list_masked(config)?;
        let agents = config.agents.keys().map(|agent| agent.as_str().into()).collect();
        book.append(Event::Config { path: config.path.clone(), digest: loaded.digest(), agents })?;
        book.void_approvals(BASIS_CHANGED, |_| true)?;
        let unmetered = config.budgets.iter().filter(|budget| {
            matches!(budget.limit, Limit::Rate(_) | Limit::Hours(_) | Limit::RunLength(_))
        });
        book.put_note(
            SETTINGS,
            &Settings {
                currency: config.currency.clone(),
                retention: Some(config.retention),
                caps: loaded.caps.iter().flatten().cloned().collect(),
                unmetered: unmetered.map(|budget| budget.label.clone()).collect(),
                agents: config.agents.keys().cloned().collect(),
                footings: loaded.footings.clone(),
                tools: loaded.tools().map(|tool| tool.name.to_string()).collect(),
                webhooks: config.webhooks.len(),
            },
        )
    }
}

/// Another file must not inherit a deployment's tiers, nor spend its budgets, by taking its name.
fn taken(config: &Config, bound: &Path) -> Error {
    Error::invalid(
        format!("the name {:?} belongs to the deployment of {}", config.name, bound.display()),
        format!(
            "give {} another name; or, if it is that file moved, run `belay check --moved`",
            config.path.display()
        ),
    )
}
