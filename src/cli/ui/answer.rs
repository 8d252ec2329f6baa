//! An answer on its way to standard output.

use std::io::{IsTerminal, Write};

use super::printable;
use crate::a2a::{self, ArtifactUpdate};

/// Standard output, which always ends with a whole line.
#[derive(Default)]
pub struct Answer {
    /// The answer so far, as the agent wrote it.
    shown: String,
    is_mid_line: bool,
}

impl Answer {
    pub fn add(&mut self, update: &ArtifactUpdate) -> std::io::Result<()> {
        let text = a2a::text_of(&update.artifact.parts, "");
        if update.append || self.shown.is_empty() {
            return self.show(&text);
        }
        match text.strip_prefix(&self.shown) {
            Some(rest) => self.show(rest),
            // An artifact's last chunk may repeat all of it.
            None if update.last_chunk && self.shown.ends_with(&text) => Ok(()),
            None => self.show(&format!("\n{text}")),
        }
    }

    /// Takes this as shown.
    pub fn skip(&mut self, text: &str) {
        self.shown.push_str(text);
    }

    /// Shows what is new in the whole answer so far. After a cut call it is shorter, and its place is written again.
    pub fn catch_up(&mut self, whole: &str) -> std::io::Result<()> {
        if !whole.starts_with(&self.shown) {
            self.end_line();
            eprintln!("[the last of that text was cut off, and is written again]");
            self.shown.truncate(shared_lines(&self.shown, whole).len());
        }
        self.show(&whole[self.shown.len()..])
    }

    fn show(&mut self, text: &str) -> std::io::Result<()> {
        self.shown.push_str(text);
        // The break before a new model call's text is not needed at the start of a line.
        let text = text
            .strip_prefix("\n\n")
            .filter(|rest| !self.is_mid_line && !rest.is_empty())
            .unwrap_or(text);
        self.is_mid_line = text.chars().last().map_or(self.is_mid_line, |last| last != '\n');
        let mut output = std::io::stdout();
        output.write_all(
            if output.is_terminal() {
                printable(text)
            } else {
                text.into()
            }
            .as_bytes(),
        )?;
        output.flush()
    }

    pub fn end_line(&mut self) {
        if std::mem::take(&mut self.is_mid_line) {
            let _ = writeln!(std::io::stdout());
        }
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        self.end_line();
    }
}

/// The whole lines that both begin with. A line that is written again is so from its start, or it could not be read.
fn shared_lines<'a>(shown: &'a str, whole: &str) -> &'a str {
    let pairs = shown.split_inclusive('\n').zip(whole.split_inclusive('\n'));
    let same = pairs.take_while(|(one, other)| one == other && one.ends_with('\n'));
    &shown[..same.map(|(line, _)| line.len()).sum()]
}

#[test]
fn a_line_that_was_cut_is_written_again_from_its_start() {
    assert_eq!(shared_lines("Sö.\nw0 w1 w2", "Sö.\nw0 "), "Sö.\n");
    assert_eq!(shared_lines("w0 w1\nw2", "w0 w1"), "");
}
