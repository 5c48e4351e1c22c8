//! The options that every command takes, and what they lead to.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use belay_server::jobs::{Desk, Job, config_of};
use belay_supervisor::policy::Config;
use belay_supervisor::sandbox::Compiler;
use belay_supervisor::{Deployment, Options, RogueCommand, State, Supervisor};

use crate::failure::{Failure, Outcome};
use crate::out::{self, shell_word};
use crate::remote::{Backend, Remote};

const DEFAULT_CONFIG: &str = "belay.toml";

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Global options")]
pub struct Context {
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
    /// The config file [default: ./belay.toml]. If given, commands that need none keep to its deployment
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The state folder [default: ~/.local/state/belay]
    #[arg(long, global = true, value_name = "DIR", env = "BELAY_STATE", hide_env_values = true, value_parser = clap::builder::OsStringValueParser::new())]
    pub state: Option<std::ffi::OsString>,
    /// Keep to one deployment of the state folder
    #[arg(long, global = true, value_name = "NAME")]
    pub deployment: Option<String>,
    #[command(flatten)]
    pub remote: Remote,
}

impl Context {
    /// The whole state folder. Root becomes its owner here.
    pub fn state_folder(&self) -> Outcome<State> {
        self.remote.require_none()?;
        let state = self
            .state
            .as_ref()
            .filter(|folder| !folder.is_empty())
            .map_or_else(State::of_user, State::at)?;
        state.become_owner()?;
        Ok(state)
    }

    /// The state folder, narrowed as the options say. A config that is broken still narrows it.
    pub fn narrowed(&self) -> Outcome<State> {
        let state = self.state_folder()?;
        // A machine that has only the config can still watch and stop its fleet.
        if self.config_path().is_file()
            && state.deployment_bound_to(self.config_path()).is_none()
            && let Some(config) =
                Config::load(self.config_path()).ok().filter(|config| config.ledger.is_some())
        {
            match state.names().ok().filter(|_| self.config.is_none()) {
                None => state.enrol(&config).unwrap_or_else(|error| out::warn(error.to_string())),
                Some(names) if names.contains(&config.name) => {}
                Some(_) => out::warn(format!(
                    "this does not cover the fleet {}, which this machine has not joined; add --config {}",
                    config.name,
                    self.config_path().display()
                )),
            }
        }
        let name = match (&self.deployment, &self.config) {
            (Some(name), _) => name.clone(),
            (None, Some(config)) => state
                .deployment_bound_to(config)
                .map_or_else(|| Config::load(config).map(|it| it.name), Ok)?,
            (None, None) => return Ok(state),
        };
        Ok(state.only(name))
    }

    /// As [`Self::narrowed`], after clearing up a dead process's commit.
    pub fn state(&self) -> Outcome<State> {
        let state = self.narrowed()?;
        state.names()?;
        match state.journal().and_then(|journal| state.recover(&journal)) {
            Ok(notices) => notices.iter().for_each(out::warn),
            Err(error) => out::warn(error.to_string()),
        }
        Ok(state)
    }

    /// Has a job done: by the server if one is named, and else on the state folder.
    pub fn ask<J: Job>(&self, job: J) -> Outcome<J::Output> {
        Ok(self.backend(Self::state)?.ask(job)?)
    }

    /// The server, or else the state folder as `local` opens it.
    pub fn backend(&self, local: impl FnOnce(&Self) -> Outcome<State>) -> Outcome<Backend<'_>> {
        Ok(match self.remote.client()? {
            Some(client) => Backend::Server(client),
            None => Backend::Local(Box::new(Desk::local(local(self)?, self.options(None)?))),
        })
    }

    /// These options, kept to the deployment of the config here, if there is one. That deployment
    /// is made if it is new.
    pub fn of_one_deployment(&self) -> Outcome<Self> {
        if self.remote.server.is_some() || self.deployment.is_some() {
            return Ok(self.clone());
        }
        let state = self.state_folder()?;
        if !self.config_path().exists() && state.names().is_ok() {
            return Ok(self.clone());
        }
        let name = match state.deployment_bound_to(self.config_path()) {
            Some(name) => name,
            None => self.supervisor(None)?.deployment().name,
        };
        Ok(Self { deployment: Some(name), ..self.clone() })
    }

    /// Where the config is, or is to be written.
    pub fn config_path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(DEFAULT_CONFIG))
    }

    /// The config file, which must exist.
    pub fn existing_config(&self) -> Outcome<PathBuf> {
        if let (None, Some(name)) = (&self.config, &self.deployment) {
            let state = self.narrowed()?;
            state.names()?;
            return Ok(config_of(&state.deployment(name)?)?);
        }
        let path = self.config_path();
        if path.symlink_metadata().is_err() {
            return Err(Failure::usage(
                format!("there is no config at {}", path.display()),
                "`belay init` writes one, and --config FILE names another",
            ));
        }
        Ok(path.to_owned())
    }

    /// How this binary runs a supervisor: plugins compile in a process of their own.
    pub fn options(&self, agent: Option<&str>) -> Outcome<Options> {
        let compiler = Compiler::Command { program: own_program()?, args: vec!["compile".into()] };
        let args = vec!["drill".into(), "--rogue".into()];
        Ok(Options {
            compiler,
            rogue: Some(RogueCommand { program: own_program()?, args }),
            agent: agent.map(Into::into),
            notices: Arc::new(|line: &str| out::warn(line)),
            ..Options::default()
        })
    }

    /// Opens the config's deployment, for one agent if `agent` names it.
    pub fn supervisor(&self, agent: Option<&str>) -> Outcome<Supervisor> {
        Ok(Supervisor::open(&self.state_folder()?, &self.existing_config()?, self.options(agent)?)?)
    }

    /// The deployment of an agent: the config's, if there is one here, and else the ledger's.
    pub fn deployment_of(&self, agent: &str) -> Outcome<Deployment> {
        if self.deployment.is_none() && self.config_path().exists() {
            let supervisor = self.supervisor(Some(agent))?;
            supervisor.last_valid().require_agent(agent)?;
            return Ok(supervisor.deployment());
        }
        Ok(self.state()?.deployment_of(agent)?)
    }

    /// For commands about a run of this deployment, whose name another may use too.
    pub fn within(&self, deployment: &str) -> Self {
        let has_others = self.config.is_none()
            && self.state_folder().is_ok_and(|state| state.names().is_ok_and(|all| all.len() > 1));
        let named = has_others.then(|| deployment.to_owned());
        Self { deployment: named.or_else(|| self.deployment.clone()), ..self.clone() }
    }

    /// A `belay` command to paste, with the options that make it mean the same there.
    pub fn command(&self, words: impl AsRef<str>) -> String {
        let state = self
            .state
            .as_ref()
            .filter(|state| std::env::var_os("BELAY_STATE").as_ref() != Some(state));
        let options = [
            ("state", state.map(shell_word)),
            ("config", self.config.as_ref().map(shell_word)),
            ("deployment", self.deployment.as_ref().map(shell_word)),
        ];
        let options = options.into_iter().chain(self.remote.options());
        let options = options.filter_map(|(name, value)| Some(format!(" --{name} {}", value?)));
        format!("belay {}{}", words.as_ref(), options.collect::<String>())
    }
}

/// This very binary, even after an upgrade has replaced its file.
fn own_program() -> std::io::Result<PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}

/// Runs async work on this thread. Plugins that take long move to the sandbox's own threads.
pub fn block_on<T>(work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}
