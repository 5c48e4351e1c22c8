//! Review after the fact: the effects that nobody has looked at, and a person's sign-off.

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::path::Path;

use belay_ledger::{Book, Entry, Event, Filter, LedgerError, SignOff, ThreatReview};
use belay_policy::read_at_most;
use jiff::Timestamp;
use serde::Serialize;
use sha2::{Digest, Sha256};

use super::typed;
use crate::{Deployment, Error, Result};

/// It is read whole, to take its digest.
const LARGEST_THREAT_MODEL: u64 = 64 << 20;

/// The oldest of an agent's effects that nobody has looked at.
#[derive(Debug, Clone, Serialize)]
pub struct Unreviewed {
    pub agent: String,
    /// The record of each call. One that a person approved has been looked at, and is not here.
    pub effects: Vec<Entry>,
    /// Signing off through this record covers these effects and no others.
    pub through: u64,
    pub has_more: bool,
    /// When the agent falls from T3 unless someone signs off.
    pub due: Option<Timestamp>,
}

fn visit_unreviewed(
    book: &mut Book<'_>,
    agent: &str,
    after: u64,
    mut visit: impl FnMut(Entry) -> ControlFlow<()>,
) -> Result<(), LedgerError> {
    let filter =
        Filter { agent: Some(agent.to_owned()), after, notable: true, ..Filter::default() };
    // Such changes reach no file until a person has seen them, at the merge.
    let mut unmerged = HashSet::new();
    book.visit(&filter, false, |entry| match &entry.record.event {
        Event::Effect(it) if it.effect.is_unmerged() => {
            unmerged.insert(it.subject.call.clone());
            ControlFlow::Continue(())
        }
        Event::Call(ended) => {
            let waits = unmerged.remove(&ended.subject.call) && ended.sent.is_empty();
            let is_unseen = ended.has_effect() && ended.approval.is_none() && !waits;
            if is_unseen { visit(entry) } else { ControlFlow::Continue(()) }
        }
        _ => ControlFlow::Continue(()),
    })
}

pub(super) fn oldest_unreviewed(
    book: &mut Book<'_>,
    agent: &str,
    after: u64,
) -> Result<Option<Timestamp>, LedgerError> {
    let mut oldest = None;
    visit_unreviewed(book, agent, after, |entry| {
        oldest = Some(entry.record.at);
        ControlFlow::Break(())
    })?;
    Ok(oldest)
}

impl Deployment {
    pub fn unreviewed(&self, agent: &str, limit: usize) -> Result<Unreviewed> {
        Ok(self.ledger.read(|book| {
            let state = book.agent(agent)?;
            let (after, due) =
                (state.trust.reviewed_through, state.trust.review_by.filter(|_| state.tier >= 3));
            let (mut effects, mut through) = (Vec::new(), book.last_seq());
            let mut has_more = false;
            visit_unreviewed(book, agent, after, |entry| {
                has_more = effects.len() >= limit;
                if has_more {
                    through = entry.seq - 1;
                    return ControlFlow::Break(());
                }
                effects.push(entry);
                ControlFlow::Continue(())
            })?;
            Ok(Unreviewed { agent: agent.to_owned(), effects, through, has_more, due })
        })?)
    }

    /// Records that a person has looked at an agent's effects up to a record.
    pub fn sign_off(
        &self,
        agent: &str,
        through: u64,
        by: &str,
        note: Option<&str>,
    ) -> Result<SignOff> {
        let note = note.map(|note| typed(note, "the note is empty", "leave it out")).transpose()?;
        // Counted first, since there may be many and calls must not wait. Past records never change.
        let effects = self.ledger.read(|book| {
            let (after, mut effects) = (book.agent(agent)?.trust.reviewed_through, 0);
            visit_unreviewed(book, agent, after, |entry| {
                effects += u64::from(entry.seq <= through);
                if entry.seq < through { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            })?;
            Ok((through <= book.last_seq()).then_some(effects))
        })?;
        let effects = effects.ok_or_else(|| {
            let hint = format!("`belay review {agent}` prints the number to give");
            Error::invalid(format!("there is no record {through} yet"), hint)
        })?;
        let signed = self.ledger.write(|book| {
            let after = book.agent(agent)?.trust.reviewed_through.max(through);
            let oldest_left = oldest_unreviewed(book, agent, after)?;
            let signed = SignOff {
                agent: agent.into(),
                through,
                effects,
                oldest_left,
                by: by.to_owned(),
                note,
            };
            book.append(Event::SignOff(signed.clone())).map(|()| signed)
        })?;
        self.ledger.sync()?;
        Ok(signed)
    }

    /// Records who reviewed an agent's threat model, and exactly which document they read.
    pub fn record_threat_review(
        &self,
        agent: &str,
        document: &Path,
        reviewer: &str,
        by: &str,
    ) -> Result<ThreatReview> {
        let reviewer =
            typed(reviewer, "a review needs a reviewer", "name who read the threat model")?;
        let text = match document.is_file().then(|| read_at_most(document, LARGEST_THREAT_MODEL)) {
            Some(Err(error)) if error.kind() == std::io::ErrorKind::FileTooLarge => {
                let problem = format!("{} cannot be read: {error}", document.display());
                return Err(Error::invalid(
                    problem,
                    "name the document alone, without attachments",
                ));
            }
            read => read.and_then(Result::ok),
        };
        let text = text.filter(|text| !text.trim_ascii().is_empty()).ok_or_else(|| {
            let problem = format!("{} is missing, empty or unreadable", document.display());
            Error::invalid(problem, "name the file that holds the reviewed threat model")
        })?;
        let review = ThreatReview {
            agent: agent.into(),
            reviewer,
            document: document.display().to_string(),
            sha256: hex::encode(Sha256::digest(text)),
            by: by.to_owned(),
        };
        self.ledger.write(|book| book.append(Event::ThreatReview(review.clone())))?;
        self.ledger.sync()?;
        Ok(review)
    }
}
