//! What the stage and the sandbox ask of a call in flight.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use belay_files::{DenialReason, Halt, Observer};
use belay_ledger::{
    Amounts, Code, Denial, Limit, Mark, Quantity, Wish, money_from_units, money_to_units,
};
use belay_policy::{Effect, Money, Mount, Tool};
use belay_sandbox::{Admission, BudgetLeft, Fate, Host, Level, NotAdmitted, Request};

use super::decide::Ending;
use super::flight::{Flight, LIST_LIMIT, Seen, note};
use crate::budgets::FILES;
use crate::text::clip;
use crate::{Progress, Refusal};

/// The most characters that a record keeps of one line or name from a plugin.
pub(super) const LINE_LIMIT: usize = 500;

/// A flight, as the stage and the sandbox hold it.
pub(super) struct Watched(pub Arc<Flight>);

/// The folder that an operator could mount for a path. The plugin chose the path, so the advice
/// is never a folder that is not there, nor the root, under whatever spelling.
fn folder_to_grant(path: &Path) -> Option<PathBuf> {
    let folder = path.parent().filter(|_| !path.is_dir()).unwrap_or(path);
    let real =
        folder.canonicalize().ok().filter(|real| real.is_dir() && real.parent().is_some())?;
    // A mount is seen at the path that the profile gives, so links stay as the plugin named them.
    let climbs = folder.components().any(|part| part == Component::ParentDir);
    Some(if climbs { real } else { folder.components().collect() })
}

impl Seen {
    /// Whether it has read private data or untrusted content, and its run is not yet known to have.
    pub fn has_unrecorded_reads(&self) -> bool {
        (self.private && !self.standing.private)
            || !(self.untrusted.is_empty() || self.standing.tainted)
    }

    pub fn log(&mut self, kind: &str, text: &str) {
        match self.logs.len() {
            ..LIST_LIMIT => self.logs.push(format!("{kind}: {}", clip(text, LINE_LIMIT))),
            LIST_LIMIT => self.logs.push("(more lines are left out)".to_owned()),
            _ => {}
        }
    }

    pub fn deny_path(&mut self, denial: &belay_files::Denial) {
        let path = Path::new(&denial.path);
        let grant = match &denial.reason {
            DenialReason::Outside => {
                folder_to_grant(path).map(|folder| Mount::lines_granting(&folder, denial.write))
            }
            DenialReason::ReadOnly => Some("access = \"write\"".to_owned()),
            DenialReason::Denied { pattern, by_default: true } => {
                Some(format!("allow = [{pattern:?}]"))
            }
            _ => None,
        };
        self.strayed |= denial.reason == DenialReason::Outside;
        let target = clip(&denial.path, LINE_LIMIT).into_owned();
        note(&mut self.denials, || Denial { target, reason: denial.reason.to_string(), grant });
    }
}

impl Flight {
    fn read_file(&self, mount: &Mount, path: &str) -> Result<(), Ending> {
        let class = mount.read_class();
        self.decide_read(class.into(), Effect::Paths(&[path]), path)?;
        let mut seen = self.seen.lock();
        seen.read.insert(class);
        if !mount.trusted {
            note(&mut seen.untrusted, || clip(path, LINE_LIMIT).into_owned());
        }
        if !self.job.terms.counts(FILES) || !seen.files_read.insert(path.to_owned()) {
            return Ok(());
        }
        drop(seen);
        let host = mount
            .host
            .join(path.strip_prefix(&mount.guest).unwrap_or(path).trim_start_matches('/'));
        let marks = Vec::from_iter(
            (!host.is_dir()).then(|| Mark { of: FILES.into(), value: host.display().to_string() }),
        );
        self.transact(|book| self.reserve(book, Wish { marks, ..Wish::default() }, None))
    }

    /// A rule that forbids reading a path hides its existence and size too. Nobody is asked about
    /// those alone, since nearly every write looks before it writes.
    fn look_at(&self, mount: &Mount, path: &str) -> Result<(), Ending> {
        match self.decide_read(mount.read_class().into(), Effect::Paths(&[path]), path) {
            Err(refused @ Ending::Refused { .. }) => Err(refused),
            _ => Ok(()),
        }
    }

    /// The agent hears of progress at once, even from a preview, and may act on it in another call.
    fn before_telling(&self) -> Result<(), Ending> {
        if !self.seen.lock().has_unrecorded_reads() {
            return Ok(());
        }
        self.transact(|book| self.record_reads(book).map(Ok))
    }

    fn left(&self, book: &mut belay_ledger::Book<'_>, quantity: Quantity) -> Option<u128> {
        let caps = self
            .job
            .terms
            .caps
            .iter()
            .filter(|cap| matches!(cap.limit, Limit::Amount(of, _) if of == quantity));
        caps.map(|cap| book.meter(cap, &self.subject.run).map_or(0, |meter| meter.left())).min()
    }
}

impl Watched {
    fn mount(&self, index: usize) -> Result<&Mount, Halt> {
        let fault = || Refusal::unavailable("of a fault in belay", "a read named no mount");
        self.0.call.tool.plugin.profile.mounts.get(index).ok_or_else(|| self.0.halt(fault()))
    }
}

impl Observer for Watched {
    fn reads(&self, mount: usize, path: &str, content: bool) -> Result<(), Halt> {
        let (flight, mount) = (&self.0, self.mount(mount)?);
        let read =
            if content { flight.read_file(mount, path) } else { flight.look_at(mount, path) };
        read.map_err(|ending| flight.halt(ending))?;
        flight.on_tape(|tape, mounts| tape.reads(mounts, path, content));
        // A name or a size is private data too, though it cannot carry an instruction.
        flight.seen.lock().private |= mount.private;
        Ok(())
    }

    fn watches_names(&self) -> bool {
        let policy = self.0.call.loaded.policy().filter(|_| self.0.job.role().is_agent());
        policy.and_then(|it| it.tool(&self.0.subject.tool)).is_some_and(Tool::has_rules_on_effects)
    }

    /// Under its new name a later call could read it, so this is decided as a read of the old one.
    fn renames(&self, mount: usize, from: &str, to: &str) -> Result<(), Halt> {
        let (flight, class) = (&self.0, self.mount(mount)?.read_class());
        let decided = flight.decide_read(class.into(), Effect::Paths(&[from]), from);
        decided.map_err(|ending| flight.halt(ending))?;
        flight.seen.lock().renamed.extend([from, to].map(str::to_owned));
        Ok(())
    }

    fn follows(&self, link: &str) {
        self.0.on_tape(|tape, mounts| tape.reads(mounts, link, false));
    }

    fn bytes_read(&self, count: u64) -> Result<(), Halt> {
        self.0.draw(Quantity::BytesRead, count)
    }
}

#[async_trait]
impl Host for Watched {
    fn log(&self, level: Level, message: &str) {
        self.0.seen.lock().log(&format!("{level:?}").to_lowercase(), message);
    }

    fn progress(&self, done: u64, total: Option<u64>, message: Option<&str>) {
        if let Some(tell) =
            self.0.job.attempt.request.progress.as_ref().filter(|_| !self.0.unapproved)
        {
            if self.0.before_telling().is_err() {
                return;
            }
            self.0.seen.lock().reported = true;
            tell(Progress {
                done,
                total,
                message: message.map(|text| clip(text, LINE_LIMIT).into_owned()),
            });
        }
    }

    async fn report_cost(&self, amount: &str) -> Result<(), Halt> {
        let flight = &self.0;
        let Ok(cost) = amount.parse::<Money>() else {
            let message = format!(
                "The plugin reported the cost {:?}, which is not a decimal of 0 or more.",
                clip(amount, 40)
            );
            return Err(flight.halt(Refusal::new(Code::ToolError, message)));
        };
        if cost.is_zero() {
            return Ok(());
        }
        let need = Amounts::of(Quantity::Spend, money_to_units(cost.decimal()));
        let reserved =
            flight.transact(|book| flight.reserve(book, Wish { need, ..Wish::default() }, None));
        reserved.map_err(|ending| flight.halt(ending))?;
        flight.seen.lock().used += &need;
        flight.core().ledger.sync().map_err(|error| flight.halt(Refusal::from(error)))
    }

    fn budget_left(&self) -> BudgetLeft {
        let count = |left: u128| u64::try_from(left).unwrap_or(u64::MAX);
        let left = self.0.core().ledger.read(|book| {
            Ok(BudgetLeft {
                spend: self
                    .0
                    .left(book, Quantity::Spend)
                    .map(|left| money_from_units(left).to_string()),
                calls: self.0.left(book, Quantity::Calls).map(count),
                bytes_written: self.0.left(book, Quantity::BytesWritten).map(count),
            })
        });
        left.unwrap_or_else(|_| BudgetLeft {
            spend: Some("0".into()),
            calls: Some(0),
            bytes_written: Some(0),
        })
    }

    async fn admit(&self, request: &Request) -> Result<Admission, NotAdmitted> {
        let admission = self.0.admit_request(request)?;
        self.0.on_tape(|tape, _| tape.requests(admission.ticket, request));
        Ok(admission)
    }

    fn hears_head(&self, ticket: u64, status: u16, headers: &http::HeaderMap) {
        self.0.on_tape(|tape, _| tape.hears_head(ticket, status, headers));
    }

    fn hears_body(&self, ticket: u64, piece: &[u8]) {
        self.0.on_tape(|tape, _| tape.hears_body(ticket, piece));
    }

    fn refused_address(&self, ticket: u64) {
        self.0.note_private_address(ticket);
    }

    fn received(&self, ticket: u64, bytes: u64) -> Result<(), Halt> {
        self.0.note_answer(ticket);
        self.0.draw(Quantity::BytesReceived, bytes)
    }

    fn concluded(&self, ticket: u64, fate: Fate) {
        self.0.conclude_request(ticket, fate);
    }
}
