//! Sending news to webhooks, from the ledger, so that it outlives the process that made it.
//!
//! Requests are signed as the Standard Webhooks specification describes, and their body has the
//! `text` field that Slack wants.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use belay_ledger::{Book, Entry, Event, Filter, Lanes, Ledger, LedgerError, digest};
use belay_policy::{Config, Webhook, WebhookEvent};
use hmac::{Hmac, KeyInit, Mac};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::notices::news;
use crate::register::Settings;
use crate::secrets::resolve;
use crate::text::visible;
use crate::{Deployment, State};

const CONSOLE: &str = "console";

/// The keys of the webhooks of the last config that was loaded.
const ENLISTED: &str = "webhooks";

/// How long a process that is ending goes on sending. The next one takes up the rest.
pub(crate) const AT_EXIT: Duration = Duration::from_secs(2);
const REQUEST_TIME: Duration = Duration::from_secs(5);

/// A locked ledger must not keep `belay kill` from returning. The news is taken at the next try.
const LEDGER_PATIENCE: Duration = Duration::from_millis(200);

/// One process sends at a time. If it dies, another takes over after this long.
const LEASE: SignedDuration = SignedDuration::from_secs(10);
const LONGEST_BACKOFF_SECONDS: i64 = 300;

/// News that a webhook has refused for this long is passed over, so that it cannot block the rest.
const GIVE_UP_AFTER: SignedDuration = SignedDuration::from_hours(24);

/// How far one webhook has been served.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Cursor {
    sent_to: u64,
    not_before: Timestamp,
    failures: u32,
}

/// Where a webhook's cursor is kept. It holds only digests, since a URL can be a secret.
fn key(webhook: &Webhook) -> String {
    let events = WebhookEvent::ALL.iter().filter(|event| webhook.events.contains(event));
    let rest = digest(events.map(ToString::to_string).chain(webhook.secret_digest.clone()));
    format!("webhook/{}/{rest}", webhook.url_digest)
}

fn keys(config: &Config) -> Vec<String> {
    config.webhooks.iter().map(key).collect()
}

fn have_one_url(key: &str, other: &str) -> bool {
    key.split('/').nth(1) == other.split('/').nth(1)
}

pub(crate) fn are_enlisted(book: &Book<'_>, config: &Config) -> Result<bool, LedgerError> {
    Ok(book.note(ENLISTED)? == Some(keys(config)))
}

/// Gives each new webhook a cursor. One that comes as another goes is taken for an edit of it, and
/// gets its unsent news. Any other starts at the present, so that it is not sent all that went before.
///
/// No cursor is dropped, since a node of a fleet may still run on the earlier config.
pub(crate) fn enlist(book: &mut Book<'_>, config: &Config) -> Result<(), LedgerError> {
    let before: Vec<String> = book.note(ENLISTED)?.unwrap_or_default();
    let now = keys(config);
    let mut gone: Vec<_> = before.iter().filter(|key| !now.contains(key)).collect();
    let mut added: Vec<_> = now.iter().filter(|key| !before.contains(key)).collect();
    // Those that keep a URL choose first.
    added.sort_by_key(|key| !gone.iter().any(|old| have_one_url(key, old)));
    for key in added {
        let was = gone.iter().position(|old| have_one_url(key, old));
        let was = was.or((!gone.is_empty()).then_some(0)).map(|at| gone.remove(at));
        let inherited = was.map(|old| book.note::<Cursor>(old)).transpose()?.flatten();
        let start = inherited.map_or(book.last_seq(), |cursor| cursor.sent_to);
        let sent_to = match book.note::<Cursor>(key)? {
            // While a config is rolled out, a webhook seems to come and go with each node's start.
            Some(own) if book.node().is_some() => own.sent_to,
            own => own.map_or(start, |own| own.sent_to.max(start)),
        };
        book.put_note(key, &Cursor { sent_to, ..Cursor::default() })?;
    }
    book.put_note(ENLISTED, &now)
}

type News = (Entry, WebhookEvent, String);

/// Also says whether any record was passed over on the way.
fn next_news(
    book: &mut Book<'_>,
    webhook: &Webhook,
    after: u64,
) -> Result<(Option<News>, bool), LedgerError> {
    let (mut found, mut passed) = (None, false);
    book.visit(&Filter { after, notable: true, ..Filter::default() }, false, |entry| {
        let news = news(&entry.record.event).filter(|(kind, _)| webhook.events.contains(kind));
        found = news.map(|(kind, line)| (entry, kind, line));
        passed |= found.is_none();
        if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    Ok((found, passed))
}

/// Takes the lease on a webhook's next piece of news, if there is any and it is due.
fn take_next(ledger: &Ledger, webhook: &Webhook) -> Result<Option<(Cursor, News)>, LedgerError> {
    let key = key(webhook);
    let due = ledger.read(|book| {
        let due =
            |cursor: &Cursor| cursor.not_before <= book.now() && cursor.sent_to < book.last_seq();
        let Some(cursor) = book.note(&key)?.filter(due) else { return Ok(None) };
        // A fleet's numbers rise while it is idle, which is no reason to write.
        let (news, passed) = next_news(book, webhook, cursor.sent_to)?;
        Ok((passed || news.is_some()).then(|| (cursor, news, book.last_seq())))
    })?;
    let Some((cursor, news, last_seq)) = due else { return Ok(None) };
    ledger.write_in(
        &Lanes::of_webhooks(),
        |waited| waited > LEDGER_PATIENCE,
        |book| {
            if book.note(&key)? != Some(cursor) {
                return Ok(None);
            }
            let next = match news {
                Some(_) => Cursor { not_before: later(book.now(), LEASE), ..cursor },
                None => Cursor { sent_to: last_seq, ..cursor },
            };
            book.put_note(&key, &next)?;
            Ok(news.map(|news| (cursor, news)))
        },
    )
}

fn later(time: Timestamp, by: SignedDuration) -> Timestamp {
    time.checked_add(by).unwrap_or(time)
}

fn signature(secret: &str, signed: &str) -> Result<String, String> {
    let key = secret.strip_prefix("whsec_").and_then(|key| STANDARD.decode(key).ok());
    let mac = Hmac::<sha2::Sha256>::new_from_slice(key.as_deref().unwrap_or(secret.as_bytes()));
    let mac = mac.map_err(|error| error.to_string())?.chain_update(signed);
    Ok(format!("v1,{}", STANDARD.encode(mac.finalize().into_bytes())))
}

impl Deployment {
    /// Notes where people reach this deployment's console, so that any process can link to it.
    pub fn set_console(&self, url: Option<&url::Url>) -> crate::Result<()> {
        Ok(self.ledger.write(|book| match url {
            Some(url) => book.put_note(CONSOLE, &url.as_str()),
            None => book.drop_note(CONSOLE),
        })?)
    }
}

fn body(config: &Config, console: Option<String>, (entry, kind, line): &News) -> String {
    let event = &entry.record.event;
    let approval = if let Event::Held(held) = event { Some(&held.id) } else { None };
    // Slack reads these three as markup for links and mentions.
    let text = visible(line).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let page = approval.map_or_else(|| "alerts".to_owned(), |id| format!("approvals/{id}"));
    let url = console.map(|console| format!("{console}#/{page}"));
    let link = url.as_ref().map_or_default(|url| format!(" {url}"));
    let text = format!("belay, {}: {text}{link}", config.name);
    let (at, agent, run) = (entry.record.at, event.agent(), event.run());
    json!({ "text": text, "mrkdwn": false, "event": kind, "deployment": config.name, "record": entry.seq,
            "at": at, "agent": agent, "run": run, "approval": approval, "url": url }).to_string()
}

/// A webhook's URL and secret, as this process's environment and files give them.
struct Address {
    url: String,
    secret: Option<String>,
}

impl Address {
    fn of(webhook: &Webhook) -> Result<Self, String> {
        let reveal = |template| {
            resolve(template).map(|it| it.value.expose().to_owned()).map_err(|it| it.to_string())
        };
        let secret = webhook.secret.as_ref().map(reveal).transpose()?;
        Ok(Self { url: reveal(&webhook.url)?, secret })
    }
}

fn post(
    config: &Config,
    address: &Address,
    id: &str,
    body: String,
    within: Duration,
) -> Result<(), String> {
    let sent_at = Timestamp::now().as_second().to_string();
    let client = crate::outbound::client(Some(config))?.redirect(reqwest::redirect::Policy::none());
    let client = client.timeout(within).build().map_err(|error| error.to_string())?;
    let mut request = client.post(&address.url).header("content-type", "application/json");
    request = request.header("webhook-id", id).header("webhook-timestamp", &sent_at);
    if let Some(secret) = &address.secret {
        request = request
            .header("webhook-signature", signature(secret, &format!("{id}.{sent_at}.{body}"))?);
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|error| error.to_string())?;
    let answer = runtime.block_on(async { request.body(body).send().await });
    runtime.shutdown_background();
    match answer.map_err(|error| error.without_url().to_string())?.status() {
        status if status.is_success() => Ok(()),
        status => Err(format!("it answered {status}")),
    }
}

/// Moves a cursor past some news, or else sets when to try again. Says whether it moved.
fn advance(
    book: &mut Book<'_>,
    key: &str,
    cursor: Cursor,
    news: &Entry,
    was_sent: bool,
) -> Result<bool, LedgerError> {
    let moves = was_sent || book.now() >= later(news.record.at, GIVE_UP_AFTER);
    let wait = (1 << cursor.failures.min(20)).min(LONGEST_BACKOFF_SECONDS);
    let not_before = later(book.now(), SignedDuration::from_secs(wait));
    let next = match moves {
        true => Cursor { sent_to: news.seq, ..Cursor::default() },
        false => Cursor { not_before, failures: cursor.failures + 1, ..cursor },
    };
    // If this process was frozen past its lease, another has gone on, and must not be set back.
    if book.note::<Cursor>(key)?.is_some_and(|now| now.sent_to == cursor.sent_to) {
        book.put_note(key, &next)?;
    }
    Ok(moves)
}

/// Sends what is due to one webhook, in order. `Ok` may hold what became of news that was not sent.
fn serve(
    ledger: &Ledger,
    config: &Config,
    webhook: &Webhook,
    within: Option<Duration>,
) -> Result<Option<String>, LedgerError> {
    // A shell that lacks the secret must neither delay the news nor count as a failed try.
    let address = match Address::of(webhook) {
        Ok(address) => address,
        Err(fault) => return Ok(Some(format!("its news waits for another process: {fault}"))),
    };
    let start = Instant::now();
    while let Some(left) = within.unwrap_or(REQUEST_TIME).checked_sub(start.elapsed())
        && let Some((cursor, news)) = take_next(ledger, webhook)?
    {
        let (seq, left) = (news.0.seq, within.map_or(REQUEST_TIME, |_| left));
        let (mark, console) =
            ledger.read(|book| Ok((digest([&book.root().key]), book.note(CONSOLE)?)))?;
        let id = format!("{}-{seq}", mark.split_at(12).0);
        let sent = post(config, &address, &id, body(config, console, &news), left);
        let moved = ledger.write_in(
            &Lanes::of_webhooks(),
            |_| false,
            |book| advance(book, &key(webhook), cursor, &news.0, sent.is_ok()),
        )?;
        if let Err(fault) = sent {
            let fate = if moved { "is given up after a day" } else { "will be tried again" };
            return Ok(Some(format!("record {seq} {fate}: {fault}")));
        }
    }
    Ok(None)
}

/// Serves every webhook and says what failed. Each has a thread, so one that stalls delays no
/// other, and the caller's thread may belong to a runtime.
pub(crate) fn deliver(ledger: &Ledger, config: &Config, within: Option<Duration>) -> Vec<String> {
    let fault = |webhook: &Webhook| {
        let fault = match serve(ledger, config, webhook, within) {
            Err(LedgerError::Busy) => return None,
            served => served.unwrap_or_else(|error| Some(error.to_string()))?,
        };
        Some(format!("the webhook at {} was not reached, and {fault}", webhook.place))
    };
    std::thread::scope(|scope| {
        let start = |it| std::thread::Builder::new().spawn_scoped(scope, move || fault(it)).ok();
        let senders: Vec<_> = config.webhooks.iter().filter_map(start).collect();
        senders.into_iter().filter_map(|sender| sender.join().ok()?).collect()
    })
}

impl State {
    /// Sends the news that is due, for a command that made some and has no process to leave it to.
    /// Gives a line for each failure.
    pub fn send_news(&self) -> Vec<String> {
        let send = |name: &String| {
            // Reading the config is far quicker than connecting to a fleet's database again.
            let listed = self.listed_config(name).and_then(|path| Config::load(path).ok());
            if listed.is_some_and(|config| config.webhooks.is_empty()) {
                return None;
            }
            let deployment = self.open_within(name, Duration::ZERO).ok()?;
            deployment
                .ledger
                .read(|book| Settings::read(book))
                .ok()
                .filter(|it| it.webhooks > 0)?;
            Some(match Config::load(deployment.config_path().ok()??) {
                Ok(config) => {
                    let ledger = &deployment.ledger;
                    // The config may have been edited since any process loaded it.
                    if !ledger.read(|book| are_enlisted(book, &config)).ok()? {
                        let gives_up = |waited| waited > LEDGER_PATIENCE;
                        let lanes = Lanes::of_webhooks();
                        ledger.write_in(&lanes, gives_up, |book| enlist(book, &config)).ok()?;
                    }
                    deliver(ledger, &config, Some(AT_EXIT))
                }
                Err(error) => {
                    vec![format!("the webhooks of {name} wait for a valid config: {error}")]
                }
            })
        };
        self.names().unwrap_or_default().iter().filter_map(send).flatten().collect()
    }
}
