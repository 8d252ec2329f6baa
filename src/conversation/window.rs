//! Keeps a request inside the model's context window. What is stored is not changed.

use std::sync::Arc;

use super::{Message, estimate_input, truncate};

pub const DROPPED_RESULT: &str = "[dropped to fit the context window]";
/// What a result takes beyond its text: its wrapping, and the marker of a cut.
const RESULT_OVERHEAD_TOKENS: u64 = 64;

pub struct Fitted {
    /// `None` if the whole conversation fits.
    pub trimmed: Option<Vec<Message>>,
    pub input_tokens: u64,
    /// The size by estimates alone, to compare with what the provider reports.
    pub estimated_tokens: u64,
}

/// Brings the input to at most `tokens_max` tokens, if it can. Earlier turns' tool results go first, and
/// then the oldest turns. A large current turn gives up its own results before the last quarter of
/// the limit is taken from history.
pub fn fit(model: &str, fixed_tokens: u64, messages: &[Message], tokens_max: u64) -> Fitted {
    let sizes: Vec<u64> = messages.iter().map(Message::estimate).collect();
    let input_tokens = estimate_input(model, fixed_tokens, messages, &sizes);
    if input_tokens <= tokens_max {
        return Fitted {
            trimmed: None,
            input_tokens,
            estimated_tokens: fixed_tokens + sizes.iter().sum::<u64>(),
        };
    }
    let mut draft = Draft {
        model,
        fixed_tokens,
        tokens_max,
        messages: messages.to_vec(),
        sizes,
    };
    draft.drop_earlier_results();
    draft.drop_turns(tokens_max / 4);
    draft.shrink_current_results();
    draft.drop_turns(0);
    Fitted {
        input_tokens: draft.input(0),
        estimated_tokens: fixed_tokens + draft.sizes.iter().sum::<u64>(),
        trimmed: Some(draft.messages),
    }
}

struct Draft<'a> {
    model: &'a str,
    fixed_tokens: u64,
    tokens_max: u64,
    messages: Vec<Message>,
    sizes: Vec<u64>,
}

fn is_question(message: &Message) -> bool {
    matches!(message, Message::User { .. })
}

fn leave_out(result: Arc<str>) -> Arc<str> {
    if result.len() > DROPPED_RESULT.len() {
        DROPPED_RESULT.into()
    } else {
        result
    }
}

impl Draft<'_> {
    fn input(&self, from: usize) -> u64 {
        estimate_input(
            self.model,
            self.fixed_tokens,
            &self.messages[from..],
            &self.sizes[from..],
        )
    }

    fn current_turn(&self) -> usize {
        self.messages.iter().rposition(is_question).unwrap_or(0)
    }

    /// Things go a quarter of the limit at a time, counted from the conversation's start. So a cut
    /// stays in one place for many turns, and the provider's cache stays warm.
    fn next_goal(&self, dropped: u64) -> u64 {
        let stride = (self.tokens_max / 4).max(1);
        (dropped / stride + 1) * stride
    }

    fn drop_earlier_results(&mut self) {
        let current = self.current_turn();
        let mut index = 0;
        let mut dropped = 0;
        while index < current && self.input(0) > self.tokens_max {
            let goal = self.next_goal(dropped);
            while index < current && dropped < goal {
                dropped += self.edit_result(index, leave_out);
                index += 1;
            }
        }
    }

    /// Stops when the input fits, or earlier turns take no more than `kept` tokens.
    fn drop_turns(&mut self, kept: u64) {
        let current = self.current_turn();
        let mut start = 0;
        let mut dropped = 0;
        let history: u64 = self.sizes[..current].iter().sum();
        while history - dropped > kept && self.input(start) > self.tokens_max {
            let goal = self.next_goal(dropped).min(history - kept);
            while start < current && (dropped < goal || !is_question(&self.messages[start])) {
                dropped += self.sizes[start];
                start += 1;
            }
        }
        self.messages.drain(..start);
        self.sizes.drain(..start);
    }

    /// The newest results are what the model is waiting for, so they share what room is left.
    fn shrink_current_results(&mut self) {
        let newest = self
            .messages
            .iter()
            .rposition(|message| !matches!(message, Message::Tool(_)))
            .map_or(0, |index| index + 1);
        for index in self.current_turn()..self.messages.len() {
            let Some(surplus) = self
                .input(0)
                .checked_sub(self.tokens_max)
                .filter(|surplus| *surplus > 0)
            else {
                return;
            };
            let share = self.sizes[index..].iter().sum::<u64>().saturating_sub(surplus)
                / (self.sizes.len() - index) as u64;
            self.edit_result(index, |text| match index >= newest {
                true => truncate(&text, usize::MAX, share.saturating_sub(RESULT_OVERHEAD_TOKENS)).into(),
                false => leave_out(text),
            });
        }
    }

    /// Returns the tokens saved.
    fn edit_result(&mut self, index: usize, edit: impl FnOnce(Arc<str>) -> Arc<str>) -> u64 {
        let Message::Tool(result) = &mut self.messages[index] else {
            return 0;
        };
        result.images = Arc::default();
        result.text = edit(std::mem::take(&mut result.text));
        let size = self.messages[index].estimate();
        std::mem::replace(&mut self.sizes[index], size).saturating_sub(size)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::conversation::{ToolCall, ToolResult};

    /// A turn with one tool round for each size of result.
    fn turn(results: &[usize]) -> Vec<Message> {
        let mut messages = vec![Message::User {
            text: "Why?".into(),
            files: Vec::new(),
        }];
        for size in results {
            messages.push(Message::Assistant {
                text: String::new(),
                calls: vec![ToolCall::default()],
                measured: None,
                replay: None,
            });
            let text = "数 1 word ".repeat(*size).into();
            messages.push(Message::Tool(ToolResult {
                call_id: String::new(),
                name: String::new(),
                text,
                is_error: false,
                images: Default::default(),
            }));
        }
        messages
    }

    fn conversation(turns: &[Vec<usize>]) -> Vec<Message> {
        let mut messages: Vec<_> = turns
            .iter()
            .flat_map(|results| [turn(results), vec![Message::assistant("So.")]].concat())
            .collect();
        messages.pop();
        messages
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, cases: 64, ..Default::default() })]

        #[test]
        fn what_is_sent_fits_and_is_whole_turns(turns in prop::collection::vec(prop::collection::vec(0..900usize, 0..5), 1..12), tokens_max in 800..9000u64) {
            let messages = conversation(&turns);
            let fitted = fit("m", 100, &messages, tokens_max);
            let sent = fitted.trimmed.as_ref().unwrap_or(&messages);
            prop_assert!(fitted.input_tokens <= tokens_max);
            prop_assert_eq!(&sent[0], &messages[0]);
            let kept = &messages[messages.len() - sent.len()..];
            prop_assert!(kept.iter().map(std::mem::discriminant).eq(sent.iter().map(std::mem::discriminant)));
        }
    }

    #[test]
    fn large_results_go_before_what_was_said() {
        for turns in [vec![vec![], vec![5000]], vec![vec![], vec![5000], vec![]]] {
            let messages = conversation(&turns);
            assert_eq!(
                fit("m", 100, &messages, 3000).trimmed.unwrap().len(),
                messages.len()
            );
        }
    }

    #[test]
    fn the_cut_seldom_moves() {
        let mut messages = Vec::new();
        let mut cuts = std::collections::BTreeSet::new();
        for _ in 0..200 {
            messages.extend(turn(&[]));
            cuts.insert(
                fit("m", 0, &messages, 4000)
                    .trimmed
                    .map(|sent| messages.len() - sent.len()),
            );
            messages.push(Message::assistant("word ".repeat(40)));
        }
        assert!((2..12).contains(&cuts.len()), "{cuts:?}");
    }
}
