//! Writes to the terminal, and asks the person at it.

pub(super) mod answer;
pub(super) mod output;
pub(super) mod progress;
pub(super) mod prompt;
pub(super) mod table;
pub(super) mod transcript;

/// Text from a model or a file must not drive the terminal.
pub fn printable(text: &str) -> String {
    text.replace('\r', "").replace(
        |letter: char| letter.is_control() && !matches!(letter, '\n' | '\t'),
        "\u{fffd}",
    )
}
