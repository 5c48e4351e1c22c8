//! One deployment, open for calls.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use belay_files::{Journal, JournalOptions};
use belay_ledger::{Book, Event, Ledger, LedgerError, RunOpened, StopScope};
use belay_policy::{Config, Profile, Secret};
use belay_sandbox::{Compiler, Plugin, Resolver, Sandbox};
use parking_lot::Mutex;

use crate::call::{self, Role};
use crate::keeper::{Keeper, Threads};
use crate::notices::{Notices, Sink};
use crate::stop::{Calls, Presence, Why, record_stop};
use crate::trust::Sampler;
use crate::{Caller, Deployment, Error, Loaded, Outcome, Request, Result, State};

/// How a [`Supervisor`] is set up.
#[derive(Clone)]
pub struct Options {
    /// Where plugins are compiled. A process of their own keeps a hostile one from taking this one down.
    pub compiler: Compiler,
    /// The one agent that this process serves, if there is just one. A kill of another agent then
    /// need not wait for it.
    pub agent: Option<String>,
    /// Takes each line that an operator should see: alerts, held calls, stops and recoveries.
    pub notices: Sink,
    /// Resolves host names in place of the system.
    pub resolver: Option<Arc<dyn Resolver>>,
    /// Takes the deployment's name over from the config file that it was bound to.
    pub rebind: bool,
    /// How a drill starts its rogue processes. Without it there can be no drill.
    pub rogue: Option<crate::RogueCommand>,
}

impl Default for Options {
    fn default() -> Self {
        let notices = Arc::new(|line: &str| tracing::warn!("{line}"));
        Self {
            compiler: Compiler::Here,
            agent: None,
            notices,
            resolver: None,
            rebind: false,
            rogue: None,
        }
    }
}

/// One plugin for the operator to call, with no config.
pub struct Single {
    pub deployment: String,
    pub name: String,
    pub plugin: Arc<Plugin>,
    pub profile: Profile,
    /// The plugin's own file, which it may not reach.
    pub file: Option<PathBuf>,
}

pub(crate) struct Core {
    pub state: State,
    pub name: String,
    pub ledger: Arc<Ledger>,
    /// Tells this ledger from every other.
    pub ledger_key: String,
    pub journal: Arc<Journal>,
    pub sandbox: Sandbox,
    pub calls: Arc<Calls>,
    pub presence: Presence,
    pub commit_turn: tokio::sync::Mutex<()>,
    pub keeper: Keeper,
    pub lease: crate::fleet::Lease,
    pub sampler: Sampler,
    pub notices: Notices,
    pub options: Options,
    config: Option<PathBuf>,
    /// The last config that was valid. Nothing waits while it holds this, so any code may take it.
    loaded: Mutex<Arc<Loaded>>,
    /// Whether its files are known to have changed since. A reload holds this while it waits for the
    /// ledger, so no transaction may take it.
    stale: Mutex<bool>,
}

impl Core {
    /// The config as it is on disk now.
    pub fn loaded(&self) -> Result<Arc<Loaded>> {
        self.loaded_for(None, Instant::now())
    }

    /// The config as it was on disk at some moment after `asked`, as far as it bears on `tool`.
    pub fn loaded_for(&self, tool: Option<&str>, asked: Instant) -> Result<Arc<Loaded>> {
        let mut stale = self.stale.lock();
        let mut loaded = self.last_valid();
        let Some(path) = &self.config else { return Ok(loaded) };
        *stale = *stale || !loaded.is_current(tool, asked);
        if *stale {
            let next =
                Loaded::reread(&self.state, path, Some(&loaded), self.options.resolver.clone())?;
            if next.config().is_some_and(|config| config.name != self.name) {
                let problem =
                    format!("{} no longer names the deployment {}", path.display(), self.name);
                return Err(Error::invalid(problem, "restart belay to use the new name"));
            }
            if next.config().map(|it| it.ledger.as_ref().map(Secret::expose))
                != loaded.config().map(|it| it.ledger.as_ref().map(Secret::expose))
            {
                return Err(Error::invalid(
                    format!("{} names another ledger now", path.display()),
                    "restart belay to use it",
                ));
            }
            // Registering makes other processes reload, so a reload that one of them caused must not.
            if !loaded.is_unedited() {
                self.state.register(&self.ledger, &next, false)?;
            }
            (loaded, *stale) = (Arc::new(next), false);
            *self.loaded.lock() = loaded.clone();
        }
        Ok(loaded)
    }

    /// Why a call may not start or have an effect, if it may not. No stop bars a compensation.
    pub fn bars(
        &self,
        book: &Book<'_>,
        subject: &belay_ledger::Subject,
        role: &Role,
    ) -> Result<Option<crate::Refusal>, LedgerError> {
        if self.lease.has_lapsed() {
            return Ok(Some(crate::Refusal::cut_off_from_fleet()));
        }
        self.state.lift_resumed(book)?;
        let stopped =
            || self.state.flags.stops_with(book, &crate::stop::Target::of(&self.name, subject));
        Ok((!matches!(role, Role::Compensating { .. }) && stopped()).then(crate::Refusal::stopped))
    }

    pub fn last_valid(&self) -> Arc<Loaded> {
        self.loaded.lock().clone()
    }

    pub fn deployment(&self) -> Deployment {
        Deployment { name: self.name.clone(), ledger: self.ledger.clone() }
    }

    pub fn notice(&self, line: &str) {
        self.notices.tell(line.to_owned());
    }

    /// Appends a record, and tells the operator if it is one that they are told of.
    pub fn announce(&self, book: &mut Book<'_>, event: Event) -> Result<(), LedgerError> {
        if let Some((_, line)) = crate::notices::news(&event) {
            self.notices.tell(line);
        }
        book.append(event)
    }

    /// Stops a scope from inside a transaction. The flag binds every later call and effect at once;
    /// the calls in flight are reached a moment later.
    pub fn stop_from_within(
        &self,
        book: &mut Book<'_>,
        scope: StopScope,
        by: &str,
        reason: String,
    ) -> Result<(), LedgerError> {
        let scope = StopScope { deployment: Some(self.name.clone()), ..scope };
        self.notice(&format!("{by} stopped {}: {reason}", crate::stop::describe(&scope)));
        let why = Why { by: Some(by.to_owned()), reason: Some(reason), at: Some(book.now()) };
        self.state.flags.set(&scope, &why)?;
        self.state.flags.forget();
        record_stop(book, &self.state.flags, &scope, &why, 0)?;
        self.keeper.reach(scope);
        Ok(())
    }
}

/// Runs an agent's calls: it decides, meters and records each, and answers to `belay kill`.
///
/// Clones share one deployment. Dropping the last one finishes its records and notifications,
/// which can block for a moment.
#[derive(Clone)]
pub struct Supervisor {
    pub(crate) core: Arc<Core>,
    _threads: Arc<Threads>,
}

impl Supervisor {
    /// Opens the deployment of a config file. Later changes to it apply to the next call.
    pub fn open(state: &State, config: &Path, options: Options) -> Result<Self> {
        let config = std::path::absolute(config).map_err(Error::io("use", config))?;
        let read = || Loaded::reread(state, &config, None, options.resolver.clone());
        let loaded = match read() {
            Err(_) if state.download_missing(&Config::load(&config)?, &options.notices)? => read(),
            loaded => loaded,
        }?;
        let name = loaded.config().map_or_default(|config| config.name.clone());
        Self::start(state, &name, Some(config), loaded, options)
    }

    /// Opens one plugin for [`Self::run`].
    pub fn single(state: &State, single: Single, options: Options) -> Result<Self> {
        let Single { deployment, name, plugin, profile, file } = single;
        let loaded = Loaded::single(state, &name, plugin, profile, Vec::from_iter(file))?;
        Self::start(state, &deployment, None, loaded, options)
    }

    fn start(
        state: &State,
        name: &str,
        config: Option<PathBuf>,
        loaded: Loaded,
        options: Options,
    ) -> Result<Self> {
        loaded.config().map_or(Ok(()), |config| state.enrol(config))?;
        let Deployment { name, ledger } = state.create(name)?;
        state.register(&ledger, &loaded, options.rebind)?;
        let quota = loaded.config().map(|config| JournalOptions { quota: config.journal_quota });
        let journal = state.journal_with(quota.unwrap_or_default())?;
        let sandbox = Sandbox::new(belay_sandbox::Options {
            cache: state.cache(),
            compiler: options.compiler.clone(),
        })
        .map_err(|error| Error::Refused(error.to_string()))?;
        let calls = Arc::new(Calls::default());
        let halt = {
            let (flags, calls, name) = (state.flags.clone(), calls.clone(), name.clone());
            move |scope: &StopScope| {
                flags.forget();
                let stopped = calls.cancel(&name, scope);
                calls.wait_until_still();
                stopped
            }
        };
        let presence = Presence::announce(state.live()?, &name, options.agent.as_deref(), halt)
            .map_err(Error::io("listen for stops in", state.root()))?;
        let core = Arc::new(Core {
            state: state.clone().only(&name),
            ledger_key: ledger.read(|book| Ok(book.root().key.clone()))?,
            commit_turn: tokio::sync::Mutex::default(),
            keeper: Keeper::default(),
            lease: Default::default(),
            sampler: Sampler::default(),
            notices: Notices::new(options.notices.clone()),
            loaded: Mutex::new(Arc::new(loaded)),
            stale: Mutex::new(false),
            name,
            ledger,
            journal,
            sandbox,
            calls,
            presence,
            options,
            config,
        });
        core.renew_lease()?;
        core.clear_up()?;
        core.follow_orders()?;
        let threads =
            Threads::start(&core).map_err(Error::io("start a thread for", state.root()))?;
        Ok(Self { core, _threads: Arc::new(threads) })
    }

    /// Makes one of an agent's calls. If the future is dropped, the call is cancelled.
    pub async fn call(&self, caller: &Arc<Caller>, request: Request) -> Outcome {
        call::call(self.core.clone(), caller.clone(), Role::Agent, request).await
    }

    /// Makes a call as the operator: confined, limited, journaled and stoppable, but subject to no
    /// rule or budget. A dry run commits and sends nothing, and gives the diff.
    pub async fn run(&self, caller: &Arc<Caller>, request: Request, dry_run: bool) -> Outcome {
        call::call(self.core.clone(), caller.clone(), Role::Operator { dry_run }, request).await
    }

    /// Joins or opens the run that a caller's calls will be part of.
    pub fn join(&self, caller: &Caller) -> Result<Arc<RunOpened>> {
        let joined = self.core.ledger.write(|book| caller.join(book, &self.core.state.flags))?;
        joined.map_err(|problem| Error::invalid(problem, "use another id for this run"))
    }

    /// Checks a caller, so that a mistake shows before its first call.
    pub fn admits(&self, caller: &Caller) -> Result<()> {
        self.core.last_valid().require_agent(&caller.agent)?;
        caller.run.as_ref().map_or(Ok(()), |_| self.join(caller).map(drop))
    }

    /// Compiles a plugin ahead of its first call.
    pub async fn prepare(&self, plugin: &Arc<Plugin>) -> Result<(), belay_sandbox::LoadError> {
        self.core.sandbox.prepare(plugin).await.map(drop)
    }

    /// The config as it is on disk now.
    pub fn loaded(&self) -> Result<Arc<Loaded>> {
        self.core.loaded()
    }

    /// The last config that was valid.
    pub fn last_valid(&self) -> Arc<Loaded> {
        self.core.last_valid()
    }

    /// The state folder, narrowed to this deployment.
    pub fn state(&self) -> &State {
        &self.core.state
    }

    pub fn deployment(&self) -> Deployment {
        self.core.deployment()
    }
}
