//! Decoding a call, once, into the one value that rules, approvers and the plugin all see.

use std::sync::Arc;
use std::time::Instant;

use belay_ledger::{Code, Content, Trace};
use belay_policy::Money;
use belay_sandbox::{Arguments, Prepared};
use serde_json::Value;

use crate::budgets::Terms;
use crate::loaded::{Loaded, Tool};
use crate::supervisor::Core;
use crate::text::{clip, visible};
use crate::{Caller, Refusal, Request};

/// The most that is kept of a tool's name that names no tool, and of an agent's reason.
const NAME_LIMIT: usize = 64;
const REASON_LIMIT: usize = 2000;

/// On whose authority a call is made.
#[derive(Clone)]
pub(crate) enum Role {
    Agent,
    /// A person runs the approved call for the agent, who is told its result later.
    Executing(String),
    /// A person gives a held call other arguments. It is previewed and held, whatever the rules
    /// say, under the key of the call that the agent will repeat.
    Editing {
        approval: String,
        key: String,
    },
    /// The operator acts: confined, limited and recorded, but asked nothing.
    Operator {
        dry_run: bool,
    },
    /// The operator undoes the call `of`, with the tool as it was then. No earlier stop bars this.
    Compensating {
        of: Arc<str>,
        tool: Arc<Tool>,
    },
}

impl Role {
    pub fn is_agent(&self) -> bool {
        matches!(self, Self::Agent | Self::Executing(_) | Self::Editing { .. })
    }

    pub fn edits(&self) -> Option<&String> {
        match self {
            Self::Editing { key, .. } => Some(key),
            _ => None,
        }
    }

    /// The approval that an edit replaces.
    pub fn replaces(&self) -> Option<&String> {
        match self {
            Self::Editing { approval, .. } => Some(approval),
            _ => None,
        }
    }

    pub fn approval(&self) -> Option<&str> {
        match self {
            Self::Executing(approval) => Some(approval),
            _ => None,
        }
    }
}

/// One try at a call. A held call takes two: its preview, and its run once approved.
pub(super) struct Attempt {
    pub core: Arc<Core>,
    pub caller: Arc<Caller>,
    pub role: Role,
    /// Its arguments have been taken out, and are in `args`.
    pub request: Request,
    pub args: Arc<Value>,
    /// The approval that the attempt before was waiting for.
    pub awaited: Option<String>,
    /// Its arguments are those of that approval, and not the caller's, so it runs under no other.
    pub edited: bool,
}

/// A call that can be run.
pub(super) struct Runnable {
    pub loaded: Arc<Loaded>,
    pub tool: Arc<Tool>,
    pub prepared: Arc<Prepared>,
    pub arguments: Arguments,
    pub amount: Option<Money>,
}

/// Why a call cannot be run, known before the ledger is asked.
pub(super) struct Unfit {
    pub refusal: Refusal,
    /// The tool is real but not on the agent's list, which stops the run.
    pub unlisted: bool,
}

impl From<Refusal> for Unfit {
    fn from(refusal: Refusal) -> Self {
        Self { refusal, unlisted: false }
    }
}

/// What every record of a call needs, whether or not it can be run.
pub(super) struct Job {
    pub attempt: Attempt,
    pub loaded: Option<Arc<Loaded>>,
    pub tool_name: Arc<str>,
    pub terms: Arc<Terms>,
    pub args: Content,
    /// The arguments' text, when they are too large to stay in a record.
    pub args_text: Option<String>,
    pub trace: Trace,
}

impl Attempt {
    fn tool(&self, loaded: &Loaded) -> Result<Arc<Tool>, Unfit> {
        let (agent, name) = (&*self.caller.agent, self.request.tool.as_str());
        if let Role::Compensating { tool, .. } = &self.role {
            return Ok(tool.clone());
        }
        if self.role.is_agent() && loaded.agent(agent).is_none() {
            let cause = format!("the config has no agent named {agent}");
            return Err(Refusal::unavailable("this agent is not set up", cause).into());
        }
        let offered = |tool: &str| !self.role.is_agent() || loaded.lists(agent, tool);
        match loaded.tool(name) {
            Some(tool) if offered(name) => Ok(tool.clone()),
            Some(_) => {
                let message = format!(
                    "{name} is not one of your tools, so this run is stopped. Tell the user."
                );
                let refusal =
                    Refusal::new(Code::Stopped, message).detail("it is not on the agent's list");
                Err(Unfit { refusal, unlisted: true })
            }
            None => {
                let name = clip(name, NAME_LIMIT);
                let known = loaded.tools().map(|tool| &*tool.name).filter(|tool| offered(tool));
                let next = match belay_policy::closest(&name, known) {
                    Some(meant) => format!("Did you mean {meant}?"),
                    None => "List the tools, and call one of those.".to_owned(),
                };
                Err(Refusal::new(
                    Code::UnknownTool,
                    format!("There is no tool named {}. {next}", visible(&name)),
                )
                .into())
            }
        }
    }

    async fn runnable(&self, loaded: Arc<Loaded>, args: Value) -> Result<Runnable, Unfit> {
        let tool = self.tool(&loaded)?;
        let bad = |cause: String| {
            Refusal::new(Code::BadArguments, format!("{cause}. Mend the arguments and call again."))
        };
        let arguments = tool.function().decode(args).map_err(|error| bad(error.to_string()))?;
        let amount = loaded.amount(&tool.name, arguments.json()).map_err(bad)?;
        let preparing = self.core.sandbox.prepare(&tool.plugin.code);
        let prepared = tokio::select! {
            biased;
            prepared = preparing => prepared.map_err(|error| Refusal::unavailable("its plugin cannot be loaded", error))?,
            () = self.request.cancel.cancelled() => return Err(Refusal::cancelled().into()),
        };
        Ok(Runnable { loaded, tool, prepared, arguments, amount })
    }
}

impl Job {
    /// Boxed, since it is handed on several times.
    pub async fn decode(mut attempt: Attempt) -> (Box<Self>, Result<Runnable, Unfit>) {
        let request = &mut attempt.request;
        request.reason =
            request.reason.as_deref().map(|reason| clip(reason, REASON_LIMIT).into_owned());
        let given = match *attempt.args {
            Value::Null => Arc::new(Value::Object(serde_json::Map::new())),
            _ => attempt.args.clone(),
        };
        let asked = attempt.request.received.unwrap_or_else(Instant::now);
        let loaded = attempt.core.loaded_for(Some(&attempt.request.tool), asked);
        let runnable = match &loaded {
            Ok(loaded) => attempt.runnable(loaded.clone(), Value::clone(&given)).await,
            Err(error) => Err(Refusal::unavailable("its configuration is not valid", error).into()),
        };
        let (args, args_text) =
            Content::of(runnable.as_ref().map_or(&*given, |it| it.arguments.json()));
        let loaded = loaded.ok();
        let tool = loaded.as_ref().and_then(|loaded| loaded.tool(&attempt.request.tool));
        let budgeted = loaded.as_ref().filter(|_| attempt.role.is_agent());
        let job = Self {
            tool_name: tool.map_or_else(
                || clip(&attempt.request.tool, NAME_LIMIT).into(),
                |tool| tool.name.clone(),
            ),
            terms: budgeted
                .map(|loaded| loaded.terms(&attempt.caller.agent, tool.map(|tool| &**tool)))
                .unwrap_or_default(),
            trace: attempt.request.trace.unwrap_or_else(Trace::random),
            loaded,
            args,
            args_text,
            attempt,
        };
        (Box::new(job), runnable)
    }

    pub fn core(&self) -> &Arc<Core> {
        &self.attempt.core
    }

    pub fn role(&self) -> &Role {
        &self.attempt.role
    }

    pub fn is_dry_run(&self) -> bool {
        matches!(self.role(), Role::Operator { dry_run: true })
    }
}
