//! Keeps a request inside the model's context window.

use std::borrow::Cow;

use super::{Message, estimate_input, truncate};

const DROPPED_RESULT: &str = "[dropped to fit the context window]";

/// The messages to send, and their size.
pub struct Fitted<'a> {
    pub messages: Cow<'a, [Message]>,
    pub input_tokens: u64,
    /// The size by estimates alone, to compare with what the provider reports.
    pub estimated_tokens: u64,
}

/// Which messages to send, free of the conversation that they were cut from.
pub enum Trimmed {
    Last(usize),
    Edited(Vec<Message>),
}

impl Fitted<'_> {
    pub fn into_trimmed(self) -> Trimmed {
        match self.messages {
            Cow::Borrowed(last) => Trimmed::Last(last.len()),
            Cow::Owned(edited) => Trimmed::Edited(edited),
        }
    }
}

impl Trimmed {
    pub fn messages<'a>(&'a self, conversation: &'a [Message]) -> &'a [Message] {
        match self {
            Self::Last(count) => &conversation[conversation.len() - count..],
            Self::Edited(messages) => messages,
        }
    }
}

/// Drops the oldest whole turns, and then the current turn's tool results, until the input is at
/// most `room` tokens or nothing more can go. What is stored is not changed.
pub fn fit<'a>(model: &str, fixed_tokens: u64, messages: &'a [Message], room: u64) -> Fitted<'a> {
    let mut sizes: Vec<u64> = messages.iter().map(Message::estimate).collect();
    let input = |messages: &[Message], sizes: &[u64]| estimate_input(model, fixed_tokens, messages, sizes);
    let is_question = |message: &Message| matches!(message, Message::User { .. });
    let current = messages.iter().rposition(is_question).unwrap_or(0);

    // Turns go a quarter of the room at a time, counted from the conversation's start. So the cut
    // stays in one place for many turns, and the provider's cache stays warm.
    let (stride, mut start, mut dropped) = ((room / 4).max(1), 0, 0);
    while start < current && input(&messages[start..], &sizes[start..]) > room {
        let goal = (dropped / stride + 1) * stride;
        while start < current && (dropped < goal || !is_question(&messages[start])) {
            dropped += sizes[start];
            start += 1;
        }
    }
    let (mut messages, sizes) = (Cow::Borrowed(&messages[start..]), &mut sizes[start..]);

    let last_round = messages
        .iter()
        .rposition(|message| !matches!(message, Message::Tool(_)))
        .map_or(0, |index| index + 1);
    let mut input_tokens = input(&messages, sizes);
    for index in 0..messages.len() {
        if input_tokens <= room {
            break;
        }
        let newest = (messages.len() - index) as u64;
        let share =
            room.saturating_sub(input_tokens - sizes[index..].iter().sum::<u64>().min(input_tokens)) / newest;
        if let Message::Tool(result) = &mut messages.to_mut()[index] {
            // The newest results are what the model is waiting for, so they share what room is left.
            result.text = match index >= last_round {
                true => truncate(std::mem::take(&mut result.text), usize::MAX, share.saturating_sub(64)),
                false if result.text.len() > DROPPED_RESULT.len() => DROPPED_RESULT.into(),
                false => continue,
            };
            sizes[index] = messages[index].estimate();
            input_tokens = input(&messages, sizes);
        }
    }
    Fitted { messages, input_tokens, estimated_tokens: fixed_tokens + sizes.iter().sum::<u64>() }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::conversation::{ToolCall, ToolResult};

    /// A turn with one tool round for each size of result.
    fn turn(results: &[usize]) -> Vec<Message> {
        let mut messages = vec![Message::User { text: "Why?".into() }];
        for size in results {
            messages.push(Message::Assistant {
                text: String::new(),
                calls: vec![ToolCall::default()],
                measured: None,
            });
            let text = "数 1 word ".repeat(*size);
            messages.push(Message::Tool(ToolResult {
                call_id: String::new(),
                name: String::new(),
                text,
                is_error: false,
            }));
        }
        messages
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, cases: 64, ..Default::default() })]

        #[test]
        fn what_is_sent_fits_and_is_whole_turns(turns in prop::collection::vec(prop::collection::vec(0..900usize, 0..5), 1..12), room in 800..9000u64) {
            let mut messages: Vec<_> = turns.iter().flat_map(|results| [turn(results), vec![Message::assistant("So.")]].concat()).collect();
            messages.pop();
            let fitted = fit("m", 100, &messages, room);
            prop_assert!(fitted.input_tokens <= room);
            prop_assert_eq!(&fitted.messages[0], &messages[0]);
            let kept = &messages[messages.len() - fitted.messages.len()..];
            prop_assert!(kept.iter().map(std::mem::discriminant).eq(fitted.messages.iter().map(std::mem::discriminant)));
        }
    }

    #[test]
    fn the_cut_seldom_moves() {
        let (mut messages, mut cuts) = (Vec::new(), std::collections::BTreeSet::new());
        for _ in 0..200 {
            messages.extend(turn(&[]));
            cuts.insert(messages.len() - fit("m", 0, &messages, 4000).messages.len());
            messages.push(Message::assistant("word ".repeat(40)));
        }
        assert!((2..12).contains(&cuts.len()), "{cuts:?}");
    }
}
