//! A config bound to the real tools.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use crate::config::check_names_some;
use crate::config::tool::Origin;
use crate::error::{ConfigError, Result, quoted, suggest};
use crate::rules::index::Index;
use crate::schema::{self, Leaves};
use crate::{
    Agent, BadValue, Class, Classes, Config, History, Limit, Money, Place, Placed, Pointer,
    Profile, Undo,
};

/// One real tool, as its plugin exports it.
#[derive(Clone, Debug)]
pub struct ToolShape {
    pub name: String,
    pub plugin: String,
    pub input_schema: Value,
    /// `null` if it is not known.
    pub output_schema: Value,
}

#[derive(Debug)]
pub struct Policy {
    config: Arc<Config>,
    tools: BTreeMap<String, Tool>,
}

/// One real tool, with what config says about it.
#[derive(Debug)]
pub struct Tool {
    pub name: String,
    pub plugin: String,
    pub profile: Arc<Profile>,
    /// Declared by the operator.
    pub classes: Classes,
    /// Those that a call can have: declared, or within its profile's reach.
    pub possible: Classes,
    /// What one call costs.
    pub price: Money,
    pub two_person_above: Option<Placed<Money>>,
    pub undo: Option<Undo>,
    pub(crate) amount: Option<Pointer>,
    pub(crate) input_schema: Value,
    pub(crate) place: Option<Place>,
    /// The agents that list it.
    pub(crate) listings: BTreeMap<String, Listing>,
    pub(crate) index: Index,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Listing {
    pub has_spend_budget: bool,
}

impl Policy {
    /// Checks every name and argument in `config` against the real tools, and indexes the rules.
    pub fn bind(config: Arc<Config>, shapes: &[ToolShape]) -> Result<Self> {
        let mut tools: BTreeMap<String, Tool> = BTreeMap::new();
        for shape in shapes {
            let tool = Tool::bind(&config, shape)?;
            if let (Some(twin), Some(plugin)) =
                (tools.insert(shape.name.clone(), tool), config.plugins.get(&shape.plugin))
            {
                let message = format!(
                    "the plugin {} also has a tool named {}",
                    quoted(&twin.plugin),
                    quoted(&twin.name)
                );
                return Err(plugin.place.error(message, "rename one of the two plugins"));
            }
        }
        let policy = Self { config, tools };
        policy.check_names()?;
        shapes.iter().try_for_each(|shape| policy.check_tool(shape))?;
        policy.check_budgets()?;
        policy.config.rules.iter().try_for_each(|rule| policy.check_rule(rule))?;
        Ok(policy)
    }

    pub fn config(&self) -> &Arc<Config> {
        &self.config
    }

    pub fn agent(&self, name: &str) -> Option<&Agent> {
        self.config.agents.get(name)
    }

    pub fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.get(name)
    }

    /// In order of name.
    pub fn tools(&self) -> impl Iterator<Item = &Tool> {
        self.tools.values()
    }

    /// Whether a real tool is on an agent's list.
    pub fn lists(&self, agent: &str, tool: &str) -> bool {
        self.tool(tool).is_some_and(|tool| tool.listings.contains_key(agent))
    }

    fn need_tool(&self, name: &str, place: &Place) -> Result<&Tool> {
        let fix = || suggest(name, self.tools.keys().map(String::as_str));
        self.tool(name).ok_or_else(|| place.error(format!("{} names no tool", quoted(name)), fix()))
    }

    fn check_names(&self) -> Result<()> {
        let config = &self.config;
        for (name, declared) in &config.tools {
            self.need_tool(name, &declared.place)?;
        }
        let in_agents = config.agents.values().flat_map(|agent| &agent.tools);
        let in_budgets = config.budgets.iter().filter_map(|budget| budget.tool.as_ref());
        let in_rules = config.rules.iter().flat_map(|rule| rule.tools.iter().chain(&rule.after));
        let in_profiles = config
            .plugins
            .values()
            .flat_map(|plugin| &plugin.profile.http)
            .flat_map(|entry| &entry.tools);
        let mut patterns = in_agents.chain(in_budgets).chain(in_rules).chain(in_profiles);
        patterns.try_for_each(|pattern| check_names_some(pattern, "tool", &self.tools))
    }

    fn check_tool(&self, shape: &ToolShape) -> Result<()> {
        let declared = self.config.tools.get(&shape.name);
        if let Some(amount) = declared.and_then(|declared| declared.amount.as_ref())
            && !Leaves::of([&shape.input_schema], amount, &amount.place)?
                .may_be(&["string", "integer", "number"])
        {
            return Err(amount.place.error(
                "this argument is not a number or text",
                "point at the argument that holds the amount",
            ));
        }
        if let Some(undo) = declared.and_then(|declared| declared.undo.as_ref()) {
            self.check_undo(shape, undo)?;
        }
        let Some(tool) = self.tool(&shape.name) else { return Ok(()) };
        let entries = tool
            .profile
            .http
            .iter()
            .filter(|entry| entry.serves(&tool.name) && !entry.price.is_zero());
        let own = tool.place.as_ref().filter(|_| !tool.price.is_zero());
        match own.or_else(|| entries.map(|entry| &entry.place).next()) {
            Some(place) => self.check_spend_budget(tool, place),
            None => Ok(()),
        }
    }

    /// Every agent that lists the tool needs a spend budget that covers it.
    fn check_spend_budget(&self, tool: &Tool, place: &Place) -> Result<()> {
        let lacking = tool
            .listings
            .iter()
            .find(|(_, listing)| !listing.has_spend_budget)
            .map(|(agent, _)| agent);
        if lacking.is_none() && self.has_any_spend_budget(tool) {
            return Ok(());
        }
        let whose = lacking.map_or_default(|agent| format!(" for agent {}", quoted(agent)));
        let message = format!("{} has a price but no spend budget{whose}", quoted(&tool.name));
        Err(place.error(message, "add a [[budgets]] entry that covers it, with lines such as `per = \"day\"` and `spend = \"20\"`"))
    }

    fn has_any_spend_budget(&self, tool: &Tool) -> bool {
        self.config
            .budgets
            .iter()
            .any(|budget| budget.is_written_spend() && budget.covers_tool(Some(&tool.name)))
    }

    fn check_undo(&self, shape: &ToolShape, undo: &Placed<Undo>) -> Result<()> {
        let target = &self.need_tool(&undo.tool, &undo.place)?.input_schema;
        let check = |schema: &Value, pointer: &str| match pointer.parse() {
            Ok(pointer) => Leaves::of([schema], &pointer, &undo.place).map(drop),
            Err(_) => Ok(()),
        };
        for (name, value) in &undo.args {
            check(target, &format!("/{name}"))?;
            match value.as_str().and_then(Origin::of) {
                Some(Origin::Args(pointer)) => check(&shape.input_schema, pointer)?,
                // The schema is of the value, or of the `{"result": ...}` around it.
                Some(Origin::Result(pointer)) => {
                    check(&shape.output_schema, pointer)
                        .or_else(|_| check(&shape.output_schema, &format!("/result{pointer}")))?;
                }
                None => {}
            }
        }
        match schema::required(target).find(|name| !undo.args.contains_key(*name)) {
            Some(name) => {
                let message = format!("{} needs the argument {}", quoted(&undo.tool), quoted(name));
                Err(undo
                    .place
                    .error(message, "add it to `args`, with a pointer such as \"/result/id\""))
            }
            None => Ok(()),
        }
    }

    fn check_budgets(&self) -> Result<()> {
        for budget in &self.config.budgets {
            if let Limit::DistinctValues { arg, .. } = &budget.limit {
                let covered = self.tools().filter(|tool| budget.covers_tool(Some(&tool.name)));
                Leaves::of(covered.map(|tool| &tool.input_schema), arg, &arg.place)?;
            }
        }
        Ok(())
    }
}

impl Tool {
    /// Whether any rule that covers it has a condition on the effect.
    pub fn has_rules_on_effects(&self) -> bool {
        !self.index.on_effects.is_empty()
    }

    fn bind(config: &Config, shape: &ToolShape) -> Result<Self> {
        let plugin = config.plugins.get(&shape.plugin).ok_or_else(|| {
            ConfigError::in_file(
                &config.path,
                format!("there is no plugin {}", quoted(&shape.plugin)),
                "add it under [plugins]",
            )
        })?;
        let name = shape.name.as_str();
        let declared = config.tools.get(name);
        let listing = |agent: &Agent| {
            let has_spend_budget =
                config.budgets_for(&agent.name, Some(name)).any(crate::Budget::is_written_spend);
            (agent.name.clone(), Listing { has_spend_budget })
        };
        let mut tool = Self {
            name: name.to_owned(),
            plugin: shape.plugin.clone(),
            profile: Arc::clone(&plugin.profile),
            classes: declared.map_or_default(|tool| tool.classes),
            possible: Classes::NONE,
            price: declared.map_or_default(|tool| tool.price),
            two_person_above: declared.and_then(|tool| tool.two_person_above.clone()),
            undo: declared.and_then(|tool| tool.undo.as_deref().cloned()),
            amount: declared.and_then(|tool| tool.amount.as_deref().cloned()),
            input_schema: shape.input_schema.clone(),
            place: declared.map(|tool| tool.place.clone()),
            listings: config
                .agents
                .values()
                .filter(|agent| agent.lists(name))
                .map(listing)
                .collect(),
            index: Index::new(
                config.rules.iter().enumerate().filter(|(_, rule)| rule.covers_tool(name)),
            ),
        };
        tool.possible = tool.within_reach();
        Ok(tool)
    }

    fn within_reach(&self) -> Classes {
        let mut classes =
            if self.classes.is_empty() { Class::ReadPublic.into() } else { self.classes };
        for mount in &self.profile.mounts {
            classes.insert(mount.read_class());
            if mount.writable && !self.read_only() {
                classes.insert(Class::Write);
            }
        }
        let history = History { private: true, ..History::default() };
        for entry in self.profile.http.iter().filter(|entry| entry.serves(&self.name)) {
            let requests = entry.methods.iter().flat_map(|method| {
                [false, true].map(|has_body| entry.classes(method, has_body, &history))
            });
            requests
                .filter(|request| request.has_read() || !self.only_reads())
                .for_each(|request| classes |= request);
        }
        classes
    }

    /// It is declared with a read class and not with `write`, so its mounts are read-only.
    pub const fn read_only(&self) -> bool {
        self.classes.has_read() && !self.classes.contains(Class::Write)
    }

    pub(crate) const fn only_reads(&self) -> bool {
        self.classes.has_read() && !self.classes.has_effect()
    }

    /// The money that a call moves, or `None` if the tool has no `amount`. An error is `bad-arguments`.
    pub fn amount(&self, args: &Value) -> Result<Option<Money>, BadValue> {
        let read = |pointer: &Pointer| {
            pointer.get(args).and_then(Money::from_json).ok_or_else(|| {
                BadValue::new(
                    format!("the argument {pointer} is not an amount of 0 or more"),
                    "give plain digits, such as 12.50",
                )
            })
        };
        self.amount.as_ref().map(read).transpose()
    }
}
