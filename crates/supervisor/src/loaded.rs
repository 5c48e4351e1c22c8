//! A config with its plugins and profiles, as one consistent whole.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Instant, SystemTime};

use belay_ledger::{Cap, digest};
use belay_policy::{
    Agent, Approvals, Classes, Config, Money, PluginSource, Policy, Profile, ToolShape, Undo,
};
use belay_sandbox::{Function, HttpClient, Plugin, Resolver};
use parking_lot::Mutex;
use serde_json::Value;

use crate::budgets::{self, Terms};
use crate::plugins::Granted;
use crate::register::Others;
use crate::stamp::Stamp;
use crate::trust::Footing;
use crate::{Error, Result, State};

/// One exported function, and what the operator declared of it.
pub struct Tool {
    pub name: Arc<str>,
    pub(crate) plugin: Arc<Granted>,
    pub(crate) index: usize,
    pub(crate) classes: Classes,
    pub(crate) price: Money,
    pub(crate) undo: Option<Undo>,
    /// Its mounts give it no write access.
    pub(crate) read_only: bool,
}

impl Tool {
    pub(crate) fn undeclared(name: &str, plugin: Arc<Granted>, index: usize) -> Self {
        Self {
            name: name.into(),
            plugin,
            index,
            classes: Classes::default(),
            price: Money::default(),
            undo: None,
            read_only: false,
        }
    }

    /// Its description and schemas.
    #[expect(clippy::indexing_slicing, reason = "the index was taken from this list")]
    pub fn function(&self) -> &Function {
        &self.plugin.code.functions()[self.index]
    }

    pub fn plugin_name(&self) -> &str {
        &self.plugin.name
    }

    /// Whether nothing that it is granted lets it have an effect.
    pub fn only_reads(&self) -> bool {
        let profile = &self.plugin.profile;
        let writes = profile.mounts.iter().any(|mount| mount.writable) && !self.read_only;
        !writes && profile.http.is_empty() && !self.classes.has_effect()
    }
}

type TermsByTool = HashMap<Option<Arc<str>>, Arc<Terms>>;

/// Everything that one version of a config says. A call uses one of these from start to end.
#[derive(Default)]
pub struct Loaded {
    /// Absent where the operator runs one plugin with no config.
    policy: Option<Policy>,
    pub(crate) plugins: BTreeMap<String, Arc<Granted>>,
    tools: BTreeMap<Arc<str>, Arc<Tool>>,
    /// By agent. Every call's tier depends on one.
    pub(crate) footings: BTreeMap<String, Footing>,
    /// One for each of the config's budgets.
    pub(crate) caps: Vec<Option<Cap>>,
    terms: Mutex<HashMap<Arc<str>, TermsByTool>>,
    http: OnceLock<Arc<HttpClient>>,
    resolver: Option<Arc<dyn Resolver>>,
    stamp: Option<Stamp>,
    /// The files that other deployments keep from tools.
    others: Option<Others>,
}

fn tools_of(plugin: &Arc<Granted>) -> impl Iterator<Item = Tool> {
    let names = plugin.code.tools(&plugin.name).into_iter().enumerate();
    names.map(|(index, name)| Tool::undeclared(&name, plugin.clone(), index))
}

fn by_name(tools: impl Iterator<Item = Tool>) -> BTreeMap<Arc<str>, Arc<Tool>> {
    tools.map(|tool| (tool.name.clone(), Arc::new(tool))).collect()
}

impl Loaded {
    /// Reads a config and all that it names. Nothing is compiled, and the state folder is only read.
    pub fn read(state: &State, path: &Path) -> Result<Self> {
        Self::reread(state, path, None, None)
    }

    /// Plugins whose files are unchanged since `earlier` are taken from there, compiled code and all.
    pub(crate) fn reread(
        state: &State,
        path: &Path,
        earlier: Option<&Self>,
        resolver: Option<Arc<dyn Resolver>>,
    ) -> Result<Self> {
        let read_from = SystemTime::now();
        let config = Arc::new(Config::load(path)?);
        let (masked, others) = state.masked(config.masked(), Some(&config.name), read_from);
        let mut code_by_source: HashMap<String, Arc<Plugin>> = HashMap::new();
        let mut plugins = BTreeMap::new();
        for (name, entry) in &config.plugins {
            let at_its_line = |error| match error {
                Error::Invalid { problem, hint } => entry.place.error(problem, hint).into(),
                error => error,
            };
            let source = format!("{} {:?}", entry.source, entry.sha256);
            let unchanged =
                code_by_source.get(&source).cloned().or_else(|| earlier?.unchanged_code(entry));
            let code = unchanged
                .map_or_else(|| state.read_plugin(&entry.source, entry.sha256.as_deref()), Ok);
            let code = code_by_source.entry(source).or_insert(code.map_err(at_its_line)?).clone();
            let mut plugin =
                Granted::new(name, code, entry.profile.clone(), &masked).map_err(at_its_line)?;
            let values = entry.profile.env.values().chain(entry.profile.config.values());
            let files = values.flat_map(|value| value.files()).map(Path::to_owned);
            let files = source_file(&entry.source)
                .into_iter()
                .chain(entry.profile.path.clone())
                .chain(files);
            plugin.stamps = files.map(|file| Stamp::new(file, read_from)).collect();
            plugins.insert(name.clone(), Arc::new(plugin));
        }

        let tools: Vec<Tool> = plugins.values().flat_map(tools_of).collect();
        let shape = |tool: &Tool| ToolShape {
            name: tool.name.to_string(),
            plugin: tool.plugin.name.clone(),
            input_schema: tool.function().input_schema.clone(),
            output_schema: tool.function().output_schema.clone(),
        };
        let policy = Policy::bind(config.clone(), &tools.iter().map(shape).collect::<Vec<_>>())?;
        crate::merge::refuse_ways_round(&policy)?;
        let names: Vec<&str> = tools.iter().map(|tool| &*tool.name).collect();
        let caps =
            config.budgets.iter().map(|budget| budgets::cap(budget, &config, &names)).collect();
        let declared = |tool: Tool| match policy.tool(&tool.name) {
            Some(it) => Tool {
                classes: it.classes,
                price: it.price,
                undo: it.undo.clone(),
                read_only: it.read_only(),
                ..tool
            },
            None => tool,
        };
        let tools = by_name(tools.into_iter().map(declared));
        let stamp = Some(Stamp::new(path.to_owned(), read_from));
        let loaded = Self {
            policy: Some(policy),
            plugins,
            tools,
            caps,
            resolver,
            stamp,
            others: Some(others),
            ..Self::default()
        };
        Ok(Self { footings: crate::trust::footings(&loaded), ..loaded })
    }

    /// One plugin under one profile, with no config.
    pub(crate) fn single(
        state: &State,
        name: &str,
        code: Arc<Plugin>,
        profile: Profile,
        mut own_files: Vec<PathBuf>,
    ) -> Result<Self> {
        own_files.extend(profile.masked());
        let (masked, _) = state.masked(own_files, None, SystemTime::now());
        let plugin = Arc::new(Granted::new(name, code, Arc::new(profile), &masked)?);
        Ok(Self {
            tools: by_name(tools_of(&plugin)),
            plugins: [(name.to_owned(), plugin)].into(),
            ..Self::default()
        })
    }

    fn unchanged_code(&self, entry: &belay_policy::Plugin) -> Option<Arc<Plugin>> {
        let (was, plugin) =
            (self.config()?.plugins.get(&entry.name)?, self.plugins.get(&entry.name)?);
        let same_file = source_file(&entry.source).is_none()
            || plugin.stamps.first()?.is_current(Instant::now());
        (was.source == entry.source && was.sha256 == entry.sha256 && same_file)
            .then(|| plugin.code.clone())
    }

    /// Whether its files are as they were read. With a tool, only those that bear on its calls are
    /// looked at, so that the check costs the same however many plugins there are.
    pub(crate) fn is_current(&self, tool: Option<&str>, asked: Instant) -> bool {
        let is_current = |stamp: &Stamp| stamp.is_current(asked);
        let mut others = self.others.iter();
        let Some(tool) = tool.and_then(|tool| self.tool(tool)) else {
            let mut stamps = others.flat_map(|it| it.lists.iter().chain([&it.folder]));
            return self.is_unedited() && stamps.all(is_current);
        };
        self.stamp.iter().chain(&tool.plugin.stamps).all(is_current)
            && (tool.plugin.profile.mounts.is_empty() || others.all(|it| is_current(&it.folder)))
    }

    /// Whether its own config, profiles and plugins are as they were read.
    pub(crate) fn is_unedited(&self) -> bool {
        let of_plugins = self.plugins.values().flat_map(|plugin| &plugin.stamps);
        self.stamp.iter().chain(of_plugins).all(|stamp| stamp.is_current(Instant::now()))
    }

    pub fn policy(&self) -> Option<&Policy> {
        self.policy.as_ref()
    }

    pub fn config(&self) -> Option<&Config> {
        self.policy().map(|policy| &**policy.config())
    }

    pub(crate) fn config_digest(&self) -> &str {
        self.config().map_or("", |config| &config.digest)
    }

    /// Names the config, its profiles and its plugins together.
    pub fn digest(&self) -> String {
        digest(self.plugins.values().map(|plugin| &*plugin.digest).chain([self.config_digest()]))
    }

    /// Names an agent's plugins, their profiles and its model together.
    pub fn fingerprint(&self, agent: &str) -> &str {
        &self.footing(agent).fingerprint
    }

    pub(crate) fn footing(&self, agent: &str) -> &Footing {
        self.footings.get(agent).unwrap_or(Footing::NONE)
    }

    pub fn currency(&self) -> &str {
        self.config().map_or("", |config| &config.currency)
    }

    pub(crate) fn approvals(&self) -> Approvals {
        self.config().map(|config| config.approvals).unwrap_or_default()
    }

    pub fn agent(&self, name: &str) -> Option<&Agent> {
        self.policy()?.agent(name)
    }

    /// The agent, or an error that lists those there are.
    pub fn require_agent(&self, name: &str) -> Result<&Agent> {
        self.agent(name).ok_or_else(|| {
            let known: Vec<&str> =
                self.config().iter().flat_map(|it| it.agents.keys()).map(String::as_str).collect();
            let hint = match known.is_empty() {
                true => format!("add [agents.{name}] to the config"),
                false => format!("the config has: {}", known.join(", ")),
            };
            Error::invalid(format!("there is no agent named {name}"), hint)
        })
    }

    pub fn tool(&self, name: &str) -> Option<&Arc<Tool>> {
        self.tools.get(name)
    }

    /// In order of name.
    pub fn tools(&self) -> impl Iterator<Item = &Arc<Tool>> {
        self.tools.values()
    }

    /// Each plugin's name and code.
    pub fn plugins(&self) -> impl Iterator<Item = (&str, &Arc<Plugin>)> {
        self.plugins.values().map(|plugin| (plugin.name.as_str(), &plugin.code))
    }

    pub fn lists(&self, agent: &str, tool: &str) -> bool {
        self.policy().is_some_and(|policy| policy.lists(agent, tool))
    }

    /// The tools on an agent's list, in order of name.
    pub fn tools_of<'a>(&'a self, agent: &'a str) -> impl Iterator<Item = &'a Arc<Tool>> {
        self.tools().filter(move |tool| self.lists(agent, &tool.name))
    }

    /// The money that a call moves. `Err` says what is wrong with its argument.
    pub(crate) fn amount(&self, tool: &str, args: &Value) -> Result<Option<Money>, String> {
        let tool = self.policy().and_then(|policy| policy.tool(tool));
        tool.map_or(Ok(None), |tool| {
            tool.amount(args).map_err(|bad| format!("{}; {}", bad.cause, bad.fix))
        })
    }

    pub(crate) fn terms(&self, agent: &Arc<str>, tool: Option<&Tool>) -> Arc<Terms> {
        let mut known = self.terms.lock();
        let terms =
            known.entry(agent.clone()).or_default().entry(tool.map(|tool| tool.name.clone()));
        let terms = terms.or_insert_with(|| {
            let budgets =
                self.config().into_iter().flat_map(|config| &config.budgets).zip(&self.caps);
            let is_rated = tool.is_some_and(|tool| {
                tool.plugin.profile.http.iter().any(|entry| entry.rate.is_some())
            });
            Arc::new(
                Terms::new(
                    budgets
                        .filter(|(budget, _)| budget.covers(agent, tool.map(|tool| &*tool.name))),
                )
                .in_lanes_of(agent, is_rated),
            )
        });
        terms.clone()
    }

    /// A failure is not kept, so that mending the CA's or the proxy's file needs no restart.
    pub(crate) fn http_client(&self) -> Result<Arc<HttpClient>, String> {
        if let Some(client) = self.http.get() {
            return Ok(client.clone());
        }
        let client = crate::outbound::plugin_client(self.config(), self.resolver.clone())?;
        Ok(self.http.get_or_init(|| Arc::new(client)).clone())
    }
}

fn source_file(source: &PluginSource) -> Option<PathBuf> {
    match source {
        PluginSource::Path(path) => Some(path.clone()),
        _ => None,
    }
}
