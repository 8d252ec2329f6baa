//! Joins the halves of a character that a server has put in two events, as `"\ud83d"` and `"\ude00"`.

use std::{borrow::Cow, sync::LazyLock};

use regex::{Captures, Regex};

/// An escaped backslash or a whole pair; a first half, perhaps at a string's end; or a second half.
static ESCAPES: LazyLock<Regex> = LazyLock::new(|| {
    let (first, second) = (r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}");
    Regex::new(&format!(
        r#"(?<whole>\\\\|{first}{second})|(?<first>{first})(?<end>")?|{second}"#
    ))
    .expect("it is a valid pattern")
});
const REPLACEMENT: &str = r"\ufffd";

#[derive(Default)]
pub(super) struct Surrogates {
    first_half: Option<String>,
}

impl Surrogates {
    /// A half that has no partner becomes U+FFFD.
    pub fn mend<'a>(&mut self, event: &'a str) -> Cow<'a, str> {
        if !event.contains(r"\ud") && !event.contains(r"\uD") {
            return event.into();
        }
        let earlier = self.first_half.take();
        ESCAPES.replace_all(event, |found: &Captures| {
            match (found.name("whole"), found.name("first")) {
                (Some(whole), _) => whole.as_str().to_owned(),
                (_, Some(first)) if found.name("end").is_some() => {
                    self.first_half = Some(first.as_str().into());
                    "\"".into()
                }
                (_, Some(_)) => REPLACEMENT.into(),
                (None, None) => earlier
                    .as_ref()
                    .map_or(REPLACEMENT.into(), |first| format!("{first}{}", &found[0])),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn halves_are_joined_and_strays_replaced() {
        let mut surrogates = Surrogates::default();
        let events = [
            r#""a\ud83d""#,
            r#""\ude00 \ud83d\ude00 \\ud83d""#,
            r#""\ude00\ud83d!""#,
        ];
        let texts = events.map(|event| serde_json::from_str::<String>(&surrogates.mend(event)).unwrap());
        assert_eq!(texts, ["a", "😀 😀 \\ud83d", "\u{fffd}\u{fffd}!"]);
    }
}
