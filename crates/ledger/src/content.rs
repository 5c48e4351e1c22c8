//! Values that a record refers to: small ones in place, large ones once, by digest.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

/// Values up to this many bytes of JSON stay inside their record.
const INLINE_LIMIT: usize = 512;

/// A record adds levels of its own, and could not be read back if it had over 127 in all.
const INLINE_DEPTH: usize = 64;

/// Whether a record that holds `value` can be read back. serde_json gives some keys a meaning.
fn is_safe_inline(value: &Value, levels: usize) -> bool {
    let inner = |value| levels > 0 && is_safe_inline(value, levels - 1);
    match value {
        Value::Array(items) => items.iter().all(inner),
        Value::Object(members) => {
            members.iter().all(|(key, value)| !key.starts_with("$serde_json::") && inner(value))
        }
        _ => true,
    }
}

/// The SHA-256 of some parts in hex. Each part's length is hashed too, so parts cannot shift.
pub fn digest<P: AsRef<[u8]>>(parts: impl IntoIterator<Item = P>) -> String {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.as_ref().len() as u64).to_be_bytes());
        hasher.update(part);
    }
    hex::encode(hasher.finalize())
}

pub(crate) fn sha256(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

/// A JSON value as the audit trail holds it. The chain covers a large value's digest alone, so
/// the value can be collected later and the chain still verifies.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    Value(Arc<Value>),
    Stored { sha256: String, bytes: u64 },
}

impl Default for Content {
    fn default() -> Self {
        Self::Value(Arc::default())
    }
}

impl Content {
    /// Describes `value`, and gives the text to pass to [`Book::keep`](crate::Book::keep) when
    /// it cannot stay in its record.
    pub fn of(value: &Value) -> (Self, Option<String>) {
        // Writing a `Value` cannot fail, and this is several times faster than its `Display`.
        let text = serde_json::to_string(value).unwrap_or_default();
        let content = Self::written_as(value, &text);
        let is_stored = matches!(content, Self::Stored { .. });
        (content, is_stored.then_some(text))
    }

    /// Describes `value`, given the text that serde_json writes for it.
    pub fn written_as(value: &Value, text: &str) -> Self {
        if text.len() <= INLINE_LIMIT && is_safe_inline(value, INLINE_DEPTH) {
            return Self::Value(Arc::new(value.clone()));
        }
        Self::Stored { sha256: sha256(text), bytes: text.len() as u64 }
    }

    /// A name for this value that differs for any other.
    pub fn identity(&self) -> String {
        match self {
            Self::Value(value) => sha256(&value.to_string()),
            Self::Stored { sha256, .. } => sha256.clone(),
        }
    }
}
