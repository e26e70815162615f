//! A point in time, stored as RFC 3339.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// How long a relaunch counts against the bound, a step for an OOM stays in force, and a killed start is remembered.
const RECENT: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Time(pub SystemTime);

impl Time {
    pub fn now() -> Self {
        Self(SystemTime::now())
    }

    /// A time after this one comes from a clock that ran ahead, and not from another instance's.
    pub fn soon() -> Self {
        Self(SystemTime::now() + Duration::from_secs(60))
    }

    /// As in `2026-08-31`.
    pub fn day(self) -> String {
        String::from(self).split('T').next().unwrap_or_default().to_owned()
    }

    /// A time far in the future comes from a clock that was wrong, and does not count either.
    pub fn is_recent(self, now: Self) -> bool {
        now.0.duration_since(self.0).unwrap_or_else(|ahead| ahead.duration()) < RECENT
    }
}

impl TryFrom<String> for Time {
    type Error = humantime::TimestampError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        humantime::parse_rfc3339_weak(&text).map(Self)
    }
}

impl From<Time> for String {
    fn from(time: Time) -> Self {
        humantime::format_rfc3339_millis(time.0.max(SystemTime::UNIX_EPOCH)).to_string()
    }
}
