//! When to try again.

use std::time::{Duration, SystemTime};

use reqwest::{StatusCode, header::HeaderMap};

pub fn is_retryable(status: StatusCode, headers: &HeaderMap) -> bool {
    match text(headers, "x-should-retry") {
        Some("true") => true,
        Some("false") => false,
        _ => matches!(status.as_u16(), 408 | 409 | 429 | 500..),
    }
}

/// The wait that a response asks for, if any.
pub fn requested_wait(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let number = |name, seconds_each: f64| {
        Duration::try_from_secs_f64(text(headers, name)?.parse::<f64>().ok()? * seconds_each).ok()
    };
    number("retry-after-ms", 0.001)
        .or_else(|| number("retry-after", 1.0))
        .or_else(|| {
            let date = httpdate::parse_http_date(text(headers, "retry-after")?).ok()?;
            Some(date.duration_since(now).unwrap_or_default())
        })
}

/// Doubles from `first` to `longest`, less up to a quarter so that clients drift apart.
pub fn backoff(failures_before: u32, first: Duration, longest: Duration) -> Duration {
    let full = first
        .saturating_mul(2u32.saturating_pow(failures_before))
        .min(longest);
    full.mul_f64(1.0 - fastrand::f64() / 4.0)
}

/// Paces the restarts of a process.
#[derive(Default)]
pub struct Restarts {
    quick_ends: u32,
}

impl Restarts {
    /// One that has run for this long is started again almost at once.
    const STEADY: Duration = Duration::from_secs(10);

    pub fn pause_after(&mut self, ran_for: Duration) -> Duration {
        self.quick_ends = if ran_for > Self::STEADY {
            0
        } else {
            self.quick_ends + 1
        };
        backoff(self.quick_ends, Duration::from_millis(100), Self::STEADY)
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(pairs: &[(&'static str, &str)]) -> Option<Duration> {
        let headers = pairs
            .iter()
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        requested_wait(&headers.collect(), SystemTime::UNIX_EPOCH)
    }

    #[test]
    fn a_requested_wait_may_be_milliseconds_seconds_or_a_date() {
        assert_eq!(
            wait(&[("retry-after", "9"), ("retry-after-ms", "250")]),
            Some(Duration::from_millis(250))
        );
        assert_eq!(wait(&[("retry-after", "1.5")]), Some(Duration::from_millis(1500)));
        assert_eq!(
            wait(&[("retry-after", "Thu, 01 Jan 1970 00:00:07 GMT")]),
            Some(Duration::from_secs(7))
        );
        for nonsense in ["-1", "NaN", "1e400", "soon"] {
            assert_eq!(wait(&[("retry-after", nonsense)]), None);
        }
    }
}
