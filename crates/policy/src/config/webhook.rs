//! `[[webhooks]]`

use sha2::{Digest, Sha256};

use crate::error::Result;
use crate::reader::Node;
use crate::words::words;
use crate::{Place, Template};

words! {
    /// What a webhook can be told of.
    WebhookEvent, "an event" {
        Alert = "alert",
        Held = "held",
        Stop = "stop",
        Demotion = "demotion",
    }
}

#[derive(Clone, Debug)]
pub struct Webhook {
    /// A template, since the URL of a Slack webhook is itself a secret.
    pub url: Template,
    /// Signs each notification.
    pub secret: Option<Template>,
    pub events: Vec<WebhookEvent>,
    pub place: Place,
    /// The digests of `url` and `secret` as they are written, so before any value is filled in.
    pub url_digest: String,
    pub secret_digest: Option<String>,
}

fn digest(node: Node<'_>) -> Result<String> {
    Ok(hex::encode(Sha256::digest(node.any_text()?)))
}

impl Webhook {
    pub(super) fn read(node: Node<'_>) -> Result<Self> {
        let table = node.table(&["url", "secret", "events"])?;
        let url = table.need("url", "\"https://hooks.example/belay\"")?;
        Ok(Self {
            url: super::read_url_template(url)?,
            secret: table.read("secret", Template::read)?,
            events: table
                .read("events", |node| node.one_or_more(Node::parsed))?
                .unwrap_or_else(|| WebhookEvent::ALL.to_vec()),
            place: node.place(),
            url_digest: digest(url)?,
            secret_digest: table.read("secret", digest)?,
        })
    }
}
