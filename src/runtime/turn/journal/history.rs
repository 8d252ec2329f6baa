//! The conversation that the model is shown: earlier tasks' messages, and then this task's own.

use crate::conversation::Message;

pub struct History {
    messages: Vec<Message>,
    own_from: usize,
}

impl History {
    pub fn new(mut earlier: Vec<Message>, own: Vec<Message>) -> Self {
        let own_from = earlier.len();
        earlier.extend(own);
        Self {
            messages: earlier,
            own_from,
        }
    }

    pub fn all(&self) -> &[Message] {
        &self.messages
    }

    pub fn own(&self) -> &[Message] {
        &self.messages[self.own_from..]
    }

    pub fn push(&mut self, message: Message) {
        self.messages.push(message);
    }

    /// Leaves it empty.
    pub fn take_own(&mut self) -> Vec<Message> {
        std::mem::take(&mut self.messages).split_off(std::mem::take(&mut self.own_from))
    }
}
