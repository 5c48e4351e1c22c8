//! Use over rolling windows.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::Amounts;

/// Use is grouped into this many buckets a window. A bucket leaves the window when its newest use
/// does, so a budget frees at most a sixtieth of its window late, and never early.
const BUCKETS: i64 = 60;

/// The stretch of time that a budget or an alert looks at.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Window {
    Run,
    Minute,
    Hour,
    Day,
    Month,
    Total,
}

impl Window {
    const ROLLING: [Self; 4] = [Self::Minute, Self::Hour, Self::Day, Self::Month];

    /// The shortest window that reaches this many microseconds back, or else the longest.
    pub fn reaching(back: i64) -> Self {
        let reaches = |window: &Self| window.length().is_some_and(|length| length >= back);
        Self::ROLLING.into_iter().find(reaches).unwrap_or(Self::Month)
    }

    /// The length in microseconds, for the windows that roll.
    pub fn length(self) -> Option<i64> {
        let minutes = match self {
            Self::Minute => 1,
            Self::Hour => 60,
            Self::Day => 24 * 60,
            Self::Month => 30 * 24 * 60,
            Self::Run | Self::Total => return None,
        };
        Some(minutes * 60_000_000)
    }
}

/// What was used for good, and what calls in flight have reserved.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Tally {
    pub used: Amounts,
    #[serde(default, skip_serializing_if = "Amounts::is_empty")]
    pub reserved: Amounts,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Bucket {
    pub first: i64,
    pub last: i64,
    pub used: Amounts,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct Rolling {
    sum: Amounts,
    buckets: VecDeque<Bucket>,
}

impl Rolling {
    fn expire(&mut self, length: i64, now: i64) {
        while let Some(bucket) = self.buckets.pop_front_if(|bucket| bucket.last + length <= now) {
            self.sum -= &bucket.used;
        }
    }

    fn add(&mut self, length: i64, now: i64, split: i64, used: &Amounts) {
        self.expire(length, now);
        self.sum += used;
        match self.buckets.back_mut() {
            Some(bucket) if bucket.first >= split && now - bucket.first < length / BUCKETS => {
                bucket.last = bucket.last.max(now);
                bucket.used += used;
            }
            _ => self.buckets.push_back(Bucket { first: now, last: now, used: *used }),
        }
    }
}

/// The use of one scope (the deployment, an agent, a tool, or an agent's tool) in every window.
/// It is kept whether or not a budget looks at it, so editing the config resets nothing.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Series {
    pub tally: Tally,
    /// No bucket spans this time, so the use since then can be told exactly.
    #[serde(default)]
    pub split: i64,
    windows: [Rolling; 4],
}

impl Series {
    pub fn add(&mut self, now: i64, used: &Amounts) {
        self.tally.used += used;
        for (rolling, window) in self.windows.iter_mut().zip(Window::ROLLING) {
            rolling.add(window.length().unwrap_or_default(), now, self.split, used);
        }
    }

    fn rolling(windows: &mut [Rolling], window: Window, now: i64) -> Option<&Rolling> {
        let slot = Window::ROLLING.iter().position(|&rolling| rolling == window)?;
        let rolling = windows.get_mut(slot)?;
        rolling.expire(window.length()?, now);
        Some(rolling)
    }

    pub fn used(&mut self, window: Window, now: i64) -> &Amounts {
        Self::rolling(&mut self.windows, window, now).map_or(&self.tally.used, |it| &it.sum)
    }

    pub fn buckets(&mut self, window: Window, now: i64) -> impl Iterator<Item = &Bucket> {
        Self::rolling(&mut self.windows, window, now)
            .into_iter()
            .flat_map(|rolling| &rolling.buckets)
    }
}
