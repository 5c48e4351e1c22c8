//! Why a job was not done, in a form that crosses the network.

use std::path::Path;

use belay_supervisor::ledger::{Code, LedgerError};
use belay_supervisor::policy::BadValue;
use belay_supervisor::{Error, Refusal};
use http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The kind of a [`Fault`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    BadUsage,
    Unauthenticated,
    Forbidden,
    /// The request must be repeated with a fresh code from the operator's authenticator.
    StepUp,
    NotFound,
    Refused,
    TooLarge,
    TooMany,
    Failed,
    Overloaded,
}

/// The body of every answer that is neither a success nor a call's refusal.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Fault {
    pub code: Cause,
    pub message: String,
    pub hint: Option<String>,
    /// Whole seconds until the request may succeed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<u64>,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error(transparent)]
    Supervisor(#[from] Error),
    #[error(transparent)]
    Refusal(Box<Refusal>),
    #[error("{}", .0.message)]
    Fault(Fault),
}

pub type Result<T, E = Problem> = std::result::Result<T, E>;

impl Cause {
    pub(crate) fn because(self, message: impl ToString) -> Problem {
        let retry_after = (self == Self::Overloaded).then_some(1);
        Problem::Fault(Fault { code: self, message: message.to_string(), hint: None, retry_after })
    }

    pub(crate) fn with_hint(self, message: impl ToString, hint: impl Into<String>) -> Problem {
        let (message, hint) = (message.to_string(), Some(hint.into()));
        Problem::Fault(Fault { code: self, message, hint, retry_after: None })
    }

    fn status(self) -> StatusCode {
        match self {
            Self::BadUsage => StatusCode::BAD_REQUEST,
            Self::Unauthenticated => StatusCode::UNAUTHORIZED,
            Self::Forbidden | Self::StepUp => StatusCode::FORBIDDEN,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::Refused => StatusCode::CONFLICT,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::TooMany => StatusCode::TOO_MANY_REQUESTS,
            Self::Failed => StatusCode::INTERNAL_SERVER_ERROR,
            Self::Overloaded => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

/// A held call is no 2xx, so that no harness can take it for done.
fn status_of(code: Code) -> StatusCode {
    match code {
        Code::BadArguments => StatusCode::BAD_REQUEST,
        Code::UnknownTool => StatusCode::NOT_FOUND,
        Code::RateLimited => StatusCode::TOO_MANY_REQUESTS,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::ToolError | Code::Trapped | Code::Timeout | Code::OverLimit => {
            StatusCode::UNPROCESSABLE_ENTITY
        }
        _ => StatusCode::CONFLICT,
    }
}

impl Problem {
    /// For a request whose credential was good when it came.
    pub(crate) fn just_ended() -> Self {
        Cause::Unauthenticated.because("this token or key has just ended")
    }

    pub(crate) fn too_many(what: &str, wait: std::time::Duration) -> Self {
        let seconds = wait.as_secs() + 1;
        let message = format!("there were too many {what}; try again in {seconds} s");
        Self::Fault(Fault { code: Cause::TooMany, message, hint: None, retry_after: Some(seconds) })
    }

    /// As a client may see it. They may have no shell on this machine, so they are told neither where
    /// the state folder is nor which command to run.
    pub(crate) fn for_a_client(self, state: &Path) -> Self {
        let fault = match self {
            Self::Refusal(_) => return self,
            Self::Fault(fault) => fault,
            Self::Supervisor(error) => error.into(),
        };
        let hide = |text: String| without_path(state, &text);
        let hint = fault.hint.filter(|hint| !hint.contains("`belay ")).map(hide);
        Self::Fault(Fault { message: hide(fault.message), hint, ..fault })
    }

    /// Its status, its `Retry-After` and its body.
    pub(crate) fn on_the_wire(self) -> (StatusCode, Option<u64>, serde_json::Value) {
        let fault = match self {
            Self::Refusal(refusal) => {
                return (status_of(refusal.code), refusal.retry_after, serde_json::json!(refusal));
            }
            Self::Fault(fault) => fault,
            Self::Supervisor(error) => error.into(),
        };
        (fault.code.status(), fault.retry_after, serde_json::json!(fault))
    }
}

/// Text for a client, with words in place of the state folder's path.
pub(crate) fn without_path(state: &Path, text: &str) -> String {
    text.replace(&*state.to_string_lossy(), "the state folder")
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        let (code, hint) = match &error {
            Error::Invalid { hint, .. } => (Cause::BadUsage, Some(hint.clone())),
            Error::Config(error) => (Cause::BadUsage, Some(error.fix().to_string())),
            Error::Refused(_) => (Cause::Refused, None),
            Error::Ledger(LedgerError::Busy) => (Cause::Overloaded, None),
            _ => (Cause::Failed, None),
        };
        Self { code, message: error.to_string(), hint, retry_after: None }
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        Self::Refusal(Box::new(refusal))
    }
}

impl From<BadValue> for Problem {
    fn from(bad: BadValue) -> Self {
        Cause::BadUsage.with_hint(bad.cause, bad.fix)
    }
}

impl From<LedgerError> for Problem {
    fn from(error: LedgerError) -> Self {
        Self::Supervisor(error.into())
    }
}
