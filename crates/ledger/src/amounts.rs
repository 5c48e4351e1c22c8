//! What budgets and alerts count, as exact integers.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Index, IndexMut, SubAssign};

use rust_decimal::{Decimal, RoundingStrategy};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Money is counted in units of 10^-12, far below the price of a token.
const MONEY_SCALE: u32 = 12;

/// One thing that is counted. Budgets cap those up to `BytesReceived`; alerts watch the rest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Quantity {
    Spend,
    Calls,
    #[serde(rename = "microseconds")]
    Time,
    BytesRead,
    BytesWritten,
    FilesChanged,
    Requests,
    BytesSent,
    BytesReceived,
    Refusals,
    Denials,
    Faults,
    FilesDeleted,
    FilesOverwritten,
}

impl Quantity {
    pub const ALL: [Self; 14] = [
        Self::Spend,
        Self::Calls,
        Self::Time,
        Self::BytesRead,
        Self::BytesWritten,
        Self::FilesChanged,
        Self::Requests,
        Self::BytesSent,
        Self::BytesReceived,
        Self::Refusals,
        Self::Denials,
        Self::Faults,
        Self::FilesDeleted,
        Self::FilesOverwritten,
    ];
}

/// A sum of money in the ledger's units. Anything finer rounds up, so dust is never free.
pub fn money_to_units(money: Decimal) -> u128 {
    let rounded = money.round_dp_with_strategy(MONEY_SCALE, RoundingStrategy::AwayFromZero);
    let shift = 10u128.pow(MONEY_SCALE - rounded.scale());
    rounded.mantissa().unsigned_abs().saturating_mul(shift)
}

/// The sum of money that `units` stand for.
pub fn money_from_units(units: u128) -> Decimal {
    let one = 10u128.pow(MONEY_SCALE);
    let decimal = |units: u128, scale| {
        let units = i128::try_from(units).unwrap_or(i128::MAX);
        Decimal::try_from_i128_with_scale(units, scale).unwrap_or(Decimal::MAX)
    };
    let whole = decimal(units / one, 0);
    whole.saturating_add(decimal(units % one, MONEY_SCALE)).normalize()
}

/// A count of each quantity. Sums saturate, so a huge amount can never wrap round to a small one.
#[derive(Debug, Clone, Copy, Default, Eq)]
pub struct Amounts {
    counts: [u128; Quantity::ALL.len()],
    /// A bit for each count that may not be zero. A call sets few, and adds them to dozens of sums.
    set: u16,
}

impl PartialEq for Amounts {
    fn eq(&self, other: &Self) -> bool {
        self.counts == other.counts
    }
}

impl Amounts {
    pub fn of(quantity: Quantity, count: impl Into<u128>) -> Self {
        Self::default().with(quantity, count)
    }

    #[must_use]
    pub fn with(mut self, quantity: Quantity, count: impl Into<u128>) -> Self {
        self[quantity] = count.into();
        self
    }

    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    /// The quantities that are not zero.
    pub fn iter(&self) -> impl Iterator<Item = (Quantity, u128)> {
        let mut left = self.set;
        let set = std::iter::from_fn(move || {
            let quantity = Quantity::ALL.get(left.trailing_zeros() as usize)?;
            left &= left - 1;
            Some((*quantity, self[*quantity]))
        });
        set.filter(|&(_, count)| count > 0)
    }

    pub fn count(&self, quantity: Quantity) -> u64 {
        u64::try_from(self[quantity]).unwrap_or(u64::MAX)
    }

    pub fn spend(&self) -> Decimal {
        money_from_units(self[Quantity::Spend])
    }
}

#[expect(clippy::indexing_slicing, reason = "the array has a slot for each quantity")]
impl Index<Quantity> for Amounts {
    type Output = u128;

    fn index(&self, quantity: Quantity) -> &u128 {
        &self.counts[quantity as usize]
    }
}

#[expect(clippy::indexing_slicing, reason = "the array has a slot for each quantity")]
impl IndexMut<Quantity> for Amounts {
    fn index_mut(&mut self, quantity: Quantity) -> &mut u128 {
        self.set |= 1 << quantity as u16;
        &mut self.counts[quantity as usize]
    }
}

impl AddAssign<&Self> for Amounts {
    fn add_assign(&mut self, other: &Self) {
        for (quantity, count) in other.iter() {
            self[quantity] = self[quantity].saturating_add(count);
        }
    }
}

impl SubAssign<&Self> for Amounts {
    fn sub_assign(&mut self, other: &Self) {
        for (quantity, count) in other.iter() {
            self[quantity] = self[quantity].saturating_sub(count);
        }
    }
}

/// Money is a decimal string in JSON, so that no reader takes it through a float.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Written {
    Count(u64),
    Money(Decimal),
}

impl Serialize for Amounts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter().map(|(quantity, _)| match quantity {
            Quantity::Spend => (quantity, Written::Money(self.spend())),
            _ => (quantity, Written::Count(self.count(quantity))),
        }))
    }
}

impl<'de> Deserialize<'de> for Amounts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let written = BTreeMap::<Quantity, Written>::deserialize(deserializer)?;
        Ok(written.into_iter().fold(Self::default(), |amounts, (quantity, value)| match value {
            Written::Count(count) => amounts.with(quantity, count),
            Written::Money(money) => amounts.with(quantity, money_to_units(money)),
        }))
    }
}
