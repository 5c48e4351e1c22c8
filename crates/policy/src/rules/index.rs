//! Finds the first matching rule of one tool without trying them all.
//!
//! Each rule is filed under one thing that it requires, such as "`/order` starts with `A-17`". A
//! question looks up its own values and tries only the rules filed there. The index never decides:
//! it may offer too many rules, but never too few.

use std::collections::HashMap;

use rust_decimal::Decimal;

use super::Rule;
use super::condition::{Condition, Subject};
use super::test::{Item, Literal, Reading, Test};
use super::text::{any_email_domain, glob_subject, normalise_path};
use crate::{Pattern, Placed, Question};

/// Rules are known by their position in the config, and every list of them is in that order.
#[derive(Debug, Default)]
pub(crate) struct Index {
    pub all: Vec<usize>,
    /// Those with a condition on the effect.
    pub on_effects: Vec<usize>,
    unfiled: Vec<usize>,
    shelves: Vec<Shelf>,
}

/// The part of a question that a shelf is looked up by.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Field {
    Agent,
    Context,
    Called,
    Subject(Subject),
}

/// How a value is turned into keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Form {
    Text,
    Number,
    Glob {
        absolute: bool,
    },
    Path {
        absolute: bool,
    },
    /// Text that may stand anywhere in the value.
    Fragment,
    Host,
    Email,
    AtMost,
    Above,
}

/// The length and hash of a prefix; for hosts, of a suffix.
type Key = (usize, u64);

/// One thing that a rule requires.
struct Requirement {
    shelf: (Field, Form),
    keys: Vec<Key>,
    bound: Option<Decimal>,
    reading: Reading,
}

#[derive(Debug)]
struct Shelf {
    field: Field,
    form: Form,
    all: Vec<usize>,
    /// Those that a value in doubt can match.
    tightening: Vec<usize>,
    /// Sorted.
    by_key: Vec<(u64, usize)>,
    lengths: Vec<usize>,
    /// For each of `all`, the loosest bound up to it, so that bisection finds the first that can pass.
    loosest_bounds: Vec<Decimal>,
}

impl Index {
    pub fn new<'a>(rules: impl Iterator<Item = (usize, &'a Rule)>) -> Self {
        let mut index = Self::default();
        let mut sharing: HashMap<Key, usize> = HashMap::new();
        let mut choices = Vec::new();
        for (at, rule) in rules {
            index.all.push(at);
            index.on_effects.extend(rule.looks_at_effect().then_some(at));
            let requirements = requirements(rule);
            requirements
                .iter()
                .flat_map(|requirement| &requirement.keys)
                .for_each(|key| *sharing.entry(*key).or_default() += 1);
            choices.push((at, requirements));
        }
        // A bound narrows the search less surely than a key that few rules share.
        const CROWD_OF_A_BOUND: usize = 16;
        let crowd = |requirement: &Requirement| {
            requirement
                .keys
                .iter()
                .filter_map(|key| sharing.get(key).copied())
                .max()
                .unwrap_or(CROWD_OF_A_BOUND)
        };
        let mut shelves = HashMap::new();
        for (at, requirements) in choices {
            match requirements.into_iter().min_by_key(crowd) {
                Some(rarest) => shelves
                    .entry(rarest.shelf.clone())
                    .or_insert_with_key(Shelf::new)
                    .file(at, &rarest),
                None => index.unfiled.push(at),
            }
        }
        index.shelves = shelves.into_values().map(Shelf::sorted).collect();
        index.shelves.sort_by_key(|shelf| shelf.all.first().copied());
        index
    }

    /// The first rule for which `matches` holds.
    pub fn first(&self, question: &Question<'_>, matches: impl Fn(usize) -> bool) -> Option<usize> {
        let mut search = Search { first: None, matches };
        for shelf in &self.shelves {
            if shelf.all.first().is_some_and(|at| search.improves(*at)) {
                shelf.search(question, &mut search);
            }
        }
        search.try_each(self.unfiled.iter().copied());
        search.first
    }
}

struct Search<F> {
    first: Option<usize>,
    matches: F,
}

impl<F: Fn(usize) -> bool> Search<F> {
    fn improves(&self, at: usize) -> bool {
        self.first.is_none_or(|first| at < first)
    }

    fn try_each(&mut self, rules: impl Iterator<Item = usize>) {
        self.first =
            rules.take_while(|at| self.improves(*at)).find(|at| (self.matches)(*at)).or(self.first);
    }
}

impl Shelf {
    fn new((field, form): &(Field, Form)) -> Self {
        let (field, form) = (field.clone(), *form);
        Self {
            field,
            form,
            all: Vec::new(),
            tightening: Vec::new(),
            by_key: Vec::new(),
            lengths: Vec::new(),
            loosest_bounds: Vec::new(),
        }
    }

    fn file(&mut self, at: usize, requirement: &Requirement) {
        self.all.push(at);
        self.tightening.extend((requirement.reading == Reading::Broad).then_some(at));
        self.by_key.extend(requirement.keys.iter().map(|(_, hash)| (*hash, at)));
        self.lengths.extend(requirement.keys.iter().map(|(length, _)| length));
        if let Some(bound) = requirement.bound {
            let before = self.loosest_bounds.last().copied().unwrap_or(bound);
            self.loosest_bounds.push(if self.form == Form::AtMost {
                before.max(bound)
            } else {
                before.min(bound)
            });
        }
    }

    fn sorted(mut self) -> Self {
        self.by_key.sort_unstable();
        self.lengths.sort_unstable();
        self.lengths.dedup();
        self
    }

    fn search(&self, question: &Question<'_>, search: &mut Search<impl Fn(usize) -> bool>) {
        // Trying a rule reads a whole list, so looking up each item of a long one would take quadratic time.
        const MOST_ITEMS: usize = 8;
        let mut items = 0;
        let mut give_up = |item| {
            items += 1;
            items > MOST_ITEMS || self.look_up(item, search).is_none()
        };
        let gave_up = match &self.field {
            Field::Agent => give_up(Item::Text(question.agent)),
            Field::Context => question.context.is_some_and(|context| give_up(Item::Text(context))),
            Field::Called => {
                let mut tools = question.history.called.iter().chain(question.history.in_doubt);
                tools.any(|tool| give_up(Item::Text(tool)))
            }
            Field::Subject(subject) => subject.any(question, give_up) == Some(true),
        };
        if gave_up {
            search.try_each(self.all.iter().copied());
        }
    }

    /// `None` if the item has no single key, so that every rule here must be tried.
    fn look_up(&self, item: Item<'_>, search: &mut Search<impl Fn(usize) -> bool>) -> Option<()> {
        if matches!(item, Item::Other(serde_json::Value::Null)) {
            search.try_each(self.tightening.iter().copied());
            return Some(());
        }
        let as_written = |absolute, normal: std::borrow::Cow<'_, str>| {
            item.text().filter(|text| *text == normal && text.starts_with('/') == absolute)
        };
        match self.form {
            Form::Text => self.try_prefixes(item.text()?.bytes(), search),
            Form::Number => {
                self.try_prefixes(item.number()?.normalize().serialize().into_iter(), search)
            }
            Form::Glob { absolute } => self
                .try_prefixes(as_written(absolute, glob_subject(item.text()?)?)?.bytes(), search),
            Form::Path { absolute } => self
                .try_prefixes(as_written(absolute, normalise_path(item.text()?)?)?.bytes(), search),
            Form::Fragment => {
                // Each occurrence of a fragment tries its rule again, which reads the whole text.
                const LONGEST: usize = 256;
                let is_plain = |text: &&str| {
                    text.len() <= LONGEST
                        && glob_subject(text).is_some_and(|normal| normal == *text)
                };
                let text = item.text().filter(is_plain)?;
                (0..text.len())
                    .for_each(|start| self.try_prefixes(text.bytes().skip(start), search));
            }
            Form::Host => self.try_prefixes(item.host()?.bytes().rev(), search),
            Form::Email => {
                any_email_domain(
                    item.text().filter(|text| !text.contains([',', ';']))?,
                    |domain| {
                        self.try_prefixes(domain.bytes().rev(), search);
                        false
                    },
                )?;
            }
            Form::AtMost | Form::Above => {
                let number = item.number()?;
                let start = self
                    .loosest_bounds
                    .partition_point(|bound| (number > *bound) == (self.form == Form::AtMost));
                search.try_each(self.all.iter().skip(start).copied());
            }
        }
        Some(())
    }

    fn try_prefixes(
        &self,
        mut bytes: impl Iterator<Item = u8>,
        search: &mut Search<impl Fn(usize) -> bool>,
    ) {
        let mut prefix = EMPTY;
        for length in &self.lengths {
            prefix = bytes.by_ref().take(length - prefix.0).fold(prefix, extend);
            if prefix.0 < *length {
                return;
            }
            let start = self.by_key.partition_point(|(hash, _)| *hash < prefix.1);
            search.try_each(
                self.by_key
                    .iter()
                    .skip(start)
                    .take_while(|(hash, _)| *hash == prefix.1)
                    .map(|(_, at)| *at),
            );
        }
    }
}

const EMPTY: Key = (0, 0xcbf2_9ce4_8422_2325);

/// FNV-1a, blind to letter case. A collision costs only a rule tried in vain.
fn extend((length, hash): Key, byte: u8) -> Key {
    (length + 1, (hash ^ u64::from(byte.to_ascii_lowercase())).wrapping_mul(0x0100_0000_01b3))
}

fn key(bytes: impl IntoIterator<Item = u8>) -> Key {
    bytes.into_iter().fold(EMPTY, extend)
}

fn requirements(rule: &Rule) -> Vec<Requirement> {
    let by_name = |field, patterns: &[Placed<Pattern>]| {
        let keys: Vec<Key> = patterns
            .iter()
            .map(|pattern| key(pattern.as_str().bytes().take_while(|byte| *byte != b'*')))
            .collect();
        (!keys.is_empty()).then_some(Requirement {
            shelf: (field, Form::Text),
            keys,
            bound: None,
            reading: Reading::Narrow,
        })
    };
    let names = [
        by_name(Field::Agent, &rule.agents),
        by_name(Field::Context, &rule.contexts),
        by_name(Field::Called, &rule.after),
    ];
    let by_conditions = rule
        .conditions
        .iter()
        .flat_map(|condition| required_by(condition).into_iter().chain(fragments_of(condition)));
    names.into_iter().flatten().chain(by_conditions).collect()
}

fn required_by(condition: &Condition) -> Option<Requirement> {
    let path =
        |form: fn(bool) -> Form, prefix: &str| (form(prefix.starts_with('/')), key(prefix.bytes()));
    let literal = |literal: &Literal| match literal {
        Literal::Text(text) => Some((Form::Text, key(text.bytes()))),
        Literal::Number(number) => Some((Form::Number, key(number.normalize().serialize()))),
        Literal::Flag(_) => None,
    };
    let requirement = |form, keys, bound| {
        Some(Requirement {
            shelf: (Field::Subject(condition.subject.clone()), form),
            keys,
            bound,
            reading: condition.reading,
        })
    };
    let keyed: Vec<(Form, Key)> = match &condition.test {
        Test::AtMost(bound) => return requirement(Form::AtMost, Vec::new(), Some(*bound)),
        Test::Above(bound) => return requirement(Form::Above, Vec::new(), Some(*bound)),
        Test::Pinned(..) => return None,
        Test::OneOf(literals) => literals.iter().map(literal).collect::<Option<_>>()?,
        Test::Glob(globs) => globs
            .iter()
            .map(|glob| path(|absolute| Form::Glob { absolute }, glob.prefix()))
            .collect(),
        Test::Regex(regexes) => {
            let prefixes: Vec<_> =
                regexes.iter().map(|regex| regex.prefixes()).collect::<Option<_>>()?;
            prefixes.into_iter().flatten().map(|prefix| (Form::Text, key(prefix))).collect()
        }
        Test::Under(folders) => folders
            .iter()
            .map(|folder| {
                path(|absolute| Form::Path { absolute }, if folder == "." { "" } else { folder })
            })
            .collect(),
        Test::Host(hosts) => {
            hosts.iter().map(|host| (Form::Host, key(host.suffix().bytes().rev()))).collect()
        }
        Test::EmailDomain(hosts) => {
            hosts.iter().map(|host| (Form::Email, key(host.suffix().bytes().rev()))).collect()
        }
    };
    let (form, _) = *keyed.first()?;
    keyed
        .iter()
        .all(|(other, _)| *other == form)
        .then(|| requirement(form, keyed.iter().map(|(_, key)| *key).collect(), None))?
}

fn fragments_of(condition: &Condition) -> Vec<Requirement> {
    let requirement = |keys| Requirement {
        shelf: (Field::Subject(condition.subject.clone()), Form::Fragment),
        keys,
        bound: None,
        reading: condition.reading,
    };
    match &condition.test {
        Test::Glob(globs) if let [glob] = globs.as_slice() => {
            glob.fragments().map(|piece| requirement(vec![key(piece.bytes())])).collect()
        }
        Test::Regex(regexes) if let [regex] = regexes.as_slice() => {
            regex.fragments().map(|any| requirement(any.into_iter().map(key).collect())).collect()
        }
        _ => Vec::new(),
    }
}
